"""One file for each thing that may happen to an update on its way to the server."""
