"""Evaluation of the global model on whole splits, and of each client's model on its rows."""
