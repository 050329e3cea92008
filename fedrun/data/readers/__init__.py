"""One reader per format. Each takes the data settings and a seed, and yields a `Source`."""
