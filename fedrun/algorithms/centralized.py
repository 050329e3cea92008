"""The baseline without federation."""

from fedrun import Algorithm


class Centralized(Algorithm):
    subspace = True
    pools_clients = True  # This is FedAvg with one client, which holds all the training rows.
