"""Cores, GPUs and processes."""
