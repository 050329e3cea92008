# Label skew; the smaller partition.alpha, the stronger.
name: dirichlet
