"""FedBABU: Oh, Kim and Yun, Towards Enhanced Representation for Federated Image Classification,
ICLR 2022.
"""

from torch import Tensor

from fedrun import Algorithm, Clients, Server, Setup, Update, UsageError
from fedrun.algorithms.requirements import require_hidden_layers


class FedBABU(Algorithm):
    """Runs FedAvg on the body, under a head that keeps its random start and is never sent.

    Its YAML file sets `eval.finetune_epochs`, so each client tunes all layers before it is scored.
    """

    def set_up(self, setup: Setup) -> None:
        require_hidden_layers(setup, "FedBABU")
        self.layout = setup.layout
        self.body_size = int(self.body_mask().sum())
        head = setup.model.get_submodule(setup.layout.head)
        if not any(weight.any() for weight in head.parameters() if weight.ndim > 1):
            raise UsageError(
                "FedBABU never trains the head, and this model's head starts at zero, so the body "
                "would get no gradient. Start the head at random, or choose algo=fedrep."
            )

    def client_update(self, clients: Clients) -> Update:
        return {"delta": clients.start - clients.train(only=self.body_mask())}

    def server_gradient(self, mean: dict[str, Tensor], server: Server) -> Tensor:
        server.upload_sizes["delta"] = self.body_size
        return mean["delta"] * self.body_mask()  # A stage's noise must not move the head either.

    def download_size(self, arrived: list[int], contacted: int) -> int:
        return contacted * self.body_size

    def body_mask(self) -> Tensor:
        return ~self.layout.mask(self.layout.head)
