"""What each kind of part is given and returns."""
