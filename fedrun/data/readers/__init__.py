"""The readers of data sets, one per format. Each returns a `Source`."""
