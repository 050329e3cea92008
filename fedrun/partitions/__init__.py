"""The built-in partitions. Each is a function that gives every training row a client."""
