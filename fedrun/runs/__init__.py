"""Run one job, and store it in a folder from which it can be resumed."""
