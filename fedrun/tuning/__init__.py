"""`fedrun tune` searches ranges of settings, with the same number of trials for each method."""
