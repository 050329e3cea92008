"""fedrun tune: searching ranges of settings, with the same budget for each method."""
