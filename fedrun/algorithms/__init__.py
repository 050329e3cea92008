"""The built-in algorithms, one file per paper.

In formulas, θ is the global weights, w a client's weights, and Δᵢ the delta that client i sends.
"""
