"""pFedMe: Dinh, Tran and Nguyen, Personalized Federated Learning with Moreau Envelopes,
NeurIPS 2020.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedrun import Algorithm, Clients, ClientState, GradientAt, Settings, Update


@dataclass
class PFedMe(Algorithm):
    """Trains a personal model v near the client's weights w, and moves w towards it.

    Both start at θ. On each batch, v takes `steps` steps on g(v) + μ(v − w), and then w takes one
    step on μ(w − v). The last v is the client's personal model.
    """

    mu: float
    steps: int
    personal_lr: float

    hooks_keep_nothing = True  # v changes only for the clients that take the step.
    rate_margin = 2  # Repeated steps on one batch magnify any instability.

    def first_client_state(self, start: Tensor) -> dict[str, Tensor]:
        return {"v": start}

    def personal_weights(self, weights: Tensor, state: ClientState) -> Tensor:
        return state["v"]

    def client_update(self, clients: Clients) -> Update:
        personal = clients.state["v"].copy_(clients.start)

        def envelope_gradient(w: Tensor, gradient_at: GradientAt) -> Tensor:
            v = personal
            for _ in range(self.steps):
                step = gradient_at(v).add_(v - w, alpha=self.mu)
                v = v.sub(step, alpha=self.personal_lr)
            torch.where(clients.is_stepping, v, personal, out=personal)
            return self.mu * (w - v)

        return {"delta": clients.start - clients.train(gradient=envelope_gradient)}

    def adapt(self, settings: Settings, sizes: np.ndarray) -> dict[str, float]:
        """Keep v's steps stable, both for the data and for the pull towards w."""
        return {"algo.personal_lr": min(self.personal_lr, 1 / (1 / settings.client.lr + self.mu))}
