"""Faster forms of the built-in networks' convolutions."""
