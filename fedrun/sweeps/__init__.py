"""Many runs: their list, and running them in turn or through a launcher."""
