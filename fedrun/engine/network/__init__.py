"""What the engine knows about a module, and does to it."""
