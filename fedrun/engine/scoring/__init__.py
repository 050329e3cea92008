"""Evaluation: the global model on whole splits, and each client's model on its own rows."""
