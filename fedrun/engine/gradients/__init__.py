"""The ways to take the gradient of some clients' losses."""
