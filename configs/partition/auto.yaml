# natural where the data has client ids, else dirichlet.
name: auto
