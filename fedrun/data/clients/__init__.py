"""Divides the examples into training and held-out splits, and among the clients."""
