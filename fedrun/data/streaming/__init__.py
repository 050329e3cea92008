"""Reads a PyTorch `Dataset`, or any other collection of items, batch by batch as needed."""
