"""FedAvg: McMahan et al., Communication-Efficient Learning of Deep Networks from Decentralized
Data, AISTATS 2017. FedAvgM, FedAdagrad, FedAdam and FedYogi only change its server optimiser.
"""

from fedrun import Algorithm


class FedAvg(Algorithm):
    """Each client trains from the global weights θ to w, and sends Δᵢ = θ − w for averaging."""

    subspace = True
