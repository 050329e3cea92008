"""Save a stored run's model for use without fedrun."""
