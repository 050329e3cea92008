"""FedAvg: McMahan et al., Communication-Efficient Learning of Deep Networks from Decentralized
Data, AISTATS 2017. FedAvgM, FedAdagrad, FedAdam and FedYogi only change its server optimiser.
"""

from fedrun import Algorithm


class FedAvg(Algorithm):
    """Δᵢ = θ − w, which is what `Algorithm` does by default."""

    subspace = True
