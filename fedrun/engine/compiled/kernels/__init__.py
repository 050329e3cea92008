"""The code that Numba compiles. It works on pointers, in the memory that `program.py` lays out.

A layer's "errors" are the gradient of the loss with respect to that layer's outputs.
"""
