"""The built-in ways to choose a round's clients."""
