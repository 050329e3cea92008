"""A module as a function of flat weights."""
