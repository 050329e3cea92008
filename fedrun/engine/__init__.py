"""How a run is computed. `setup/` builds it, and `loop.py` repeats the round in `round/`."""
