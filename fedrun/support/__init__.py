"""What every layer may use: the terminal, keyed randomness and signals."""
