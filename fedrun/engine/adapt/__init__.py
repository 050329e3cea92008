"""Fitting the settings that the user has left open to the data, before the first round."""
