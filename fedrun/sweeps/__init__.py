"""List the jobs of a sweep, and run them on this machine or through a launcher."""
