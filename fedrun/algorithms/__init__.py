"""The built-in algorithms, one file per method, and a few helpers that they share.

In formulas, θ is the global weights, w a client's weights, and Δᵢ the delta that client i sends.
"""
