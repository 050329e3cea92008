"""List the jobs of a sweep, and run them in turn or through a launcher."""
