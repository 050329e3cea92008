"""Faster forms of convolutions."""
