"""FedSAM: Qu et al., Generalized Federated Learning via Sharpness Aware Minimization, ICML 2022."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from fedrun import Algorithm, Clients, GradientAt, Update


@dataclass
class FedSAM(Algorithm):
    """Seeks flat minima by stepping with the gradient at w + ρg/‖g‖. g is the gradient at w."""

    radius: float  # ρ

    subspace = True
    hooks_keep_nothing = True
    rate_margin = 4  # Near SGD's largest stable learning rate, SAM oscillates for ever.

    def client_update(self, clients: Clients) -> Update:
        return {"delta": clients.start - clients.train(gradient=self._uphill_gradient)}

    def _uphill_gradient(self, w: Tensor, gradient_at: GradientAt) -> Tensor:
        g = gradient_at(w)
        return gradient_at(w + self.radius * F.normalize(g, dim=1))
