"""MOON: Li, He and Song, Model-Contrastive Federated Learning, CVPR 2021."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from fedrun import Algorithm, Batch, Clients, Settings, Update


@dataclass
class Moon(Algorithm):
    """Pulls a client's features towards the global model's, and away from its previous model's.

    The loss gains −μ log[e^(a/τ) / (e^(a/τ) + e^(b/τ))]. The features are the last layer's input,
    a is their cosine similarity to the global model's, and b to the previous model's (at first θ).
    """

    mu: float
    temperature: float  # τ

    hooks_keep_nothing = True

    def first_client_state(self, start: Tensor) -> dict[str, Tensor]:
        return {"previous": start}

    def client_update(self, clients: Clients) -> Update:
        references = {"global": clients.start, "previous": clients.state["previous"]}
        w = clients.train(loss=self._loss, references=references)
        clients.state["previous"] = w
        return {"delta": clients.start - w}

    def _loss(self, batch: Batch) -> Tensor:
        a = F.cosine_similarity(batch.features, batch.references["global"].features)
        b = F.cosine_similarity(batch.features, batch.references["previous"].features)
        contrast = F.softplus((b - a) / self.temperature)  # the docstring's −log[...], simplified
        return batch.loss() + self.mu * contrast

    def check(self, settings: Settings) -> list[str]:
        if settings.model.traits.trains_one_layer:
            return [
                f"model={settings.model.name} has no trained layer before its last, so MOON is "
                "FedAvg here. Try model=mlp."
            ]
        return []
