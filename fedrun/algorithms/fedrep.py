"""FedRep: Collins et al., Exploiting Shared Representations for Personalized Federated Learning,
ICML 2021.
"""

from dataclasses import dataclass

from torch import nn

from fedrun import Algorithm, Clients, Setup, Update
from fedrun.algorithms.requirements import require_hidden_layers


@dataclass
class FedRep(Algorithm):
    """Each client keeps its head. It trains the head alone, then the body, and sends the body."""

    head_epochs: int

    def set_up(self, setup: Setup) -> None:
        require_hidden_layers(setup, "FedRep")

    def local_parameters(self, model: nn.Module, head: str) -> list[str]:
        return [head]

    def client_update(self, clients: Clients) -> Update:
        is_head = clients.layout.mask(clients.layout.head)
        with_new_head = clients.train(self.head_epochs, only=is_head)
        clients.restart(with_new_head)  # Otherwise a straggler would have no steps for the body.
        return {"delta": clients.start - clients.train(only=~is_head)}
