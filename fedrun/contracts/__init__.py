"""What each kind of part is given and returns. `fedrun` exports all of these."""
