"""The baseline without federation."""

from fedrun import Algorithm


class Centralized(Algorithm):
    """FedAvg with one client, which holds all the training rows."""

    subspace = True
    pools_clients = True
