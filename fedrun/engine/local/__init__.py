"""Local training: the `Clients` object that an algorithm gets, its batches and its optimisers."""
