"""Check, measure and adapt a PyTorch module, so that the engine can run it on flat weights."""
