"""Read data, split it, prepare it for the model and divide it among the clients."""
