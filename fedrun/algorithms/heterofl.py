"""HeteroFL: Diao, Ding and Tarokh, Computation and Communication Efficient Federated Learning for
Heterogeneous Clients, ICLR 2021; and FedRolex: Alam et al., NeurIPS 2022.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedrun import Algorithm, Clients, Server, Setup, Update, UsageError
from fedrun.algorithms.channels import Channels
from fedrun.algorithms.requirements import (
    refuse_compression,
    refuse_running_statistics,
    require_hidden_layers,
)


@dataclass
class HeteroFL(Algorithm):
    """Each client trains a share r of each hidden layer's channels, with outputs divided by r.

    The clients take the `rates` in turn. A weight becomes its mean over the clients that hold it.
    The channels are the first ones or, with `rolling`, a window that moves by one in each round.
    """

    rates: list[float]
    rolling: bool

    hooks_keep_nothing = True

    def set_up(self, setup: Setup) -> list[str]:
        are_shares = all(type(rate) in (int, float) and 0 < rate <= 1 for rate in self.rates)
        if not (self.rates and are_shares):
            raise UsageError("algo.rates must list shares up to 1, as in algo.rates=[1,0.5,0.25].")
        self.sums_by_group, self.channels = len(self.rates), None
        if min(self.rates) < 1:
            require_hidden_layers(setup, "HeteroFL")
            refuse_running_statistics(setup, "HeteroFL")
            self.channels = Channels(setup)
            refuse_compression(setup.settings, "HeteroFL's clients send models of different sizes")
        self.sizes = [
            int(cut.count_nonzero()) for cut in self.factors(1, torch.empty(setup.layout.size))
        ]
        if max(self.rates[: len(setup.clients)]) < 1 and not self.rolling:
            return [
                "No client has the rate 1, so some channels are scored with their random start. "
                "Use a narrower model, or set algo.rolling=true."
            ]
        return []

    def client_update(self, clients: Clients) -> Update:
        groups = [client % len(self.rates) for client in clients.ids]
        by_rate = self.factors(clients.round, clients.start)
        factors = torch.stack([by_rate[group] for group in groups])
        # The whole model with the weights w·factors computes what the sub-model would.
        w = clients.train(only=factors > 0, gradient=lambda w, at: at(w * factors).mul_(factors))
        return {"delta": clients.start - w, "group": torch.tensor(groups).to(w, non_blocking=True)}

    def server_gradient(self, mean: dict[str, Tensor], server: Server) -> Tensor:
        is_held = torch.stack(self.factors(server.round, server.start)) > 0
        shares = is_held * server.group_shares.to(server.start)[:, None]  # [rates, parameters]
        server.upload_sizes = {"delta": self.total_size(server.ids) / server.cohort, "group": 0}
        total = shares.sum(0)
        return (shares * server.group_means["delta"]).sum(0) / total.where(total > 0, 1)

    def download_size(self, arrived: list[int], contacted: int) -> float:
        """Count the mean of the rates' sizes for each client whose update did not arrive."""
        others = max(contacted - len(arrived), 0)
        return self.total_size(arrived) + others * sum(self.sizes) / len(self.sizes)

    def total_size(self, clients: list[int]) -> int:
        return sum(self.sizes[client % len(self.sizes)] for client in clients)

    def factors(self, round: int, like: Tensor) -> list[Tensor]:
        """Return, for each rate, the factors that turn the model into this round's sub-model."""
        if self.channels is None:
            return [torch.ones_like(like)] * len(self.rates)
        shift = round - 1 if self.rolling else 0
        return [self.channels.cut(rate, shift, like) for rate in self.rates]
