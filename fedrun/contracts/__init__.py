"""The base classes of all parts. Each says what its methods are given and must return."""
