"""Train and evaluate small networks in machine code, which Numba compiles once."""
