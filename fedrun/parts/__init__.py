"""From a group's settings to the object that they name, be it built in or the user's."""
