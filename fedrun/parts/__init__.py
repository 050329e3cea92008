"""Building the part that a group's settings name, whether it is built in or the user's."""
