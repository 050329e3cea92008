"""Local training: the handle that an algorithm is given, its batches and its optimisers."""
