"""One reader per format. Each yields a `Source`."""
