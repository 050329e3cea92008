"""Helpers for the whole package, such as terminal output, seeds, signals and memory limits."""
