"""Manage the cores, GPUs, memory and processes that a run uses."""
