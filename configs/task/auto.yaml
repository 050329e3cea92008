# The sibling that the labels call for.
name: auto
