"""FedPer: Arivazhagan et al., Federated Learning with Personalization Layers, 2019."""

from torch import nn

from fedrun import Algorithm, Settings


class FedPer(Algorithm):
    """Runs FedAvg, but each client keeps a personal last layer."""

    def local_parameters(self, model: nn.Module, head: str) -> list[str]:
        return [head]

    def check(self, settings: Settings) -> list[str]:
        if settings.model.traits.is_linear:
            name = settings.model.name
            return [f"model={name} has one layer only, so FedPer is algo=local. Try model=mlp."]
        return []
