"""Turns a user's PyTorch `Dataset` into a data set: its splits, clients, batches and labels."""
