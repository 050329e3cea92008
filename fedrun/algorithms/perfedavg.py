"""Per-FedAvg, in its first-order form: Fallah, Mokhtari and Ozdaglar, Personalized Federated
Learning with Theoretical Guarantees, NeurIPS 2020.
"""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from fedrun import Algorithm, Clients, GradientAt, Settings, Update


@dataclass
class PerFedAvg(Algorithm):
    """Learns weights from which one step of the size α gives each client a good model.

    A training step is w ← w − η·g₂(w − α·g₁(w)), where g₁ and g₂ are gradients on two batches.
    """

    alpha: float

    hooks_keep_nothing = True

    def client_update(self, clients: Clients) -> Update:
        return {"delta": clients.start - clients.train(gradient=self.gradient_after_a_step)}

    def gradient_after_a_step(self, w: Tensor, gradient_at: GradientAt) -> Tensor:
        return gradient_at(w - self.alpha * gradient_at(w), second_batch=True)

    def personalize(self, clients: Clients) -> Tensor:
        return clients.weights - self.alpha * clients.batch_gradient()

    def adapt(self, settings: Settings, sizes: np.ndarray) -> dict[str, float]:
        """Keep α within the clients' learning rate, since a larger step may be unstable."""
        return {"algo.alpha": min(self.alpha, settings.client.lr)}
