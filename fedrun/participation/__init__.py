"""One file for each way to choose a round's clients."""
