"""What a run and a sweep keep on disk."""
