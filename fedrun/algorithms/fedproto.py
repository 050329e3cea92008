"""FedProto: Tan et al., Federated Prototype Learning across Heterogeneous Clients, AAAI 2022."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedrun import Algorithm, Batch, Clients, ClientState, Server, Setup, Update, UsageError
from fedrun.algorithms.requirements import require_classes, require_hidden_layers

_NEVER_PREDICTED = -1e4  # the logit of a class that has no prototype yet


@dataclass
class FedProto(Algorithm):
    """Clients share no weights, but a prototype P for each class: the mean of the head's input h.

    The loss gains μ times the mean of (h − P)² for the row's class. A client predicts the class
    whose prototype is nearest. A class that no client of a round has keeps its prototype.
    """

    mu: float

    hooks_keep_nothing = True

    def set_up(self, setup: Setup) -> None:
        require_classes(setup, "FedProto")
        require_hidden_layers(setup, "FedProto")
        head = setup.model.get_submodule(setup.layout.head)
        if type(head) is not nn.Linear or head.bias is None or not head.weight.requires_grad:
            raise UsageError("FedProto needs a last layer that is a trained nn.Linear with a bias.")
        self.layout, self.shape = setup.layout, (setup.classes, head.in_features)

    def local_parameters(self, model: nn.Module, head: str) -> list[str]:
        return [""]

    def first_server_state(self, start: Tensor) -> dict[str, Tensor]:
        return {
            "prototypes": start.new_zeros(self.shape),
            "is_known": start.new_zeros(self.shape[0]),
        }

    def client_update(self, clients: Clients) -> Update:
        prototypes, is_known = clients.server_state["prototypes"], clients.server_state["is_known"]

        def loss(batch: Batch) -> Tensor:
            one_hot = batch.one_hot
            distances = (batch.features - one_hot @ prototypes).square().mean(1)
            return batch.loss() + self.mu * (one_hot @ is_known) * distances

        w = clients.train(loss=loss)
        sums, counts = clients.evaluate(lambda b: (b.one_hot.T @ b.features, b.one_hot.sum(0)))
        means = sums / counts.clamp(min=1)[..., None]
        return {"delta": clients.start - w, "prototypes": means, "has_class": counts > 0}

    def server_gradient(self, mean: dict[str, Tensor], server: Server) -> Tensor:
        state, share = server.state, mean["has_class"][:, None]
        state["prototypes"] = torch.where(
            share > 0, mean["prototypes"] / share, state["prototypes"]
        )
        state["is_known"] = state["is_known"].maximum(share.flatten().sign())
        server.upload_sizes["prototypes"] = float(share.sum()) * self.shape[1]  # its classes only
        return mean["delta"]

    def download_size(self, arrived: list[int], contacted: int) -> int:
        return contacted * self.shape[0] * self.shape[1]

    def personal_weights(self, weights: Tensor, state: ClientState) -> Tensor:
        """Make the head predict the nearest prototype: −‖h − P‖² is 2P·h − ‖P‖² plus a constant."""
        prototypes, is_known = state.server["prototypes"], state.server["is_known"] > 0
        if not is_known.any():
            return weights
        matrix, bias = 2 * prototypes, -prototypes.square().sum(1)
        bias = bias.where(is_known, _NEVER_PREDICTED)
        named, head = self.layout.views(weights), self.layout.head
        if len(named[f"{head}.bias"]) < len(bias):  # The first class's logit is fixed at 0.
            matrix, bias = matrix[1:] - matrix[0], bias[1:] - bias[0]
        return self.layout.flatten(named | {f"{head}.weight": matrix, f"{head}.bias": bias})
