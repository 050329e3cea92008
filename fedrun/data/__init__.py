"""Reading data, splitting it and dealing it to clients."""
