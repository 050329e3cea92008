"""How a round is computed: flat weights, batched clients, subspaces, devices and ranks."""
