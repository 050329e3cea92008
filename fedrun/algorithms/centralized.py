"""The baseline without federation."""

from fedrun import Algorithm


class Centralized(Algorithm):
    """Runs FedAvg with a single client, which holds all the training rows."""

    subspace = True
    pools_clients = True
