"""One round. Start with `run.py`, which calls the other modules in order."""
