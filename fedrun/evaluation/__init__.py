"""Score a stored run's model on a labelled file, with bootstrap intervals."""
