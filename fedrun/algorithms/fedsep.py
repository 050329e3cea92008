"""FedSEP, the stateless form of FedEP. `fedep.py` names the paper and explains the notation."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedrun import Algorithm, Clients, Settings, Update


@dataclass
class FedSEP(Algorithm):
    """Runs FedAvg during the burn-in, then EP with every mᵢ = θ, so that clients keep no state."""

    burn_in_rounds: int
    precision: float

    subspace = True
    hooks_keep_nothing = True

    def client_update(self, clients: Clients) -> Update:
        if clients.round <= self.burn_in_rounds:
            return {"delta": clients.start - clients.train()}
        return {"delta": self.tilted_delta(clients, factor=clients.start)}

    def tilted_delta(self, clients: Clients, factor: Tensor) -> Tensor:
        """Train with mᵢ = `factor`. Return θ minus the mean of the weights after each epoch."""
        precision = self.precision * clients.loss_scale
        stiffness = precision * (1 / clients.shares - 1)
        offset = precision * (factor - clients.start) - stiffness * clients.start
        total, count = torch.zeros_like(offset), torch.zeros_like(stiffness)
        for _ in range(clients.epochs):
            steps = clients.steps
            end = clients.train(1, correction=lambda w: offset.addcmul(stiffness, w))
            has_trained = clients.steps > steps  # A straggler may have stopped before this epoch.
            total, count = total + has_trained * end, count + has_trained
        return clients.start - total / count

    def adapt(self, settings: Settings, sizes: np.ndarray) -> dict[str, float]:
        """Halve λ until no step pulls a client past θ. The smallest client is pulled hardest."""
        client, precision = settings.client, self.precision
        pull = sizes.sum() / sizes - 1
        if client.reduction == "sum":
            pull *= sizes if client.batch_size == "full" else np.minimum(sizes, client.batch_size)
        while client.optimizer == "sgd" and client.lr * precision * pull.max() > 1:
            precision /= 2
        return {"algo.precision": precision}
