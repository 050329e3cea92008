# Shuffled, and of equal size.
name: iid
