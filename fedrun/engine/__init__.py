"""How a round is computed. `loop.py` is the place to start."""
