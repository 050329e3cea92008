"""IFCA: Ghosh et al., An Efficient Framework for Clustered Federated Learning, NeurIPS 2020."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedrun import Algorithm, Clients, Server, Settings, Setup, Update
from fedrun.algorithms.requirements import refuse_running_statistics, require_plain_server

_NUDGE = 1e-3  # the deviation of the noise that sets a copy of a model apart from it


@dataclass
class IFCA(Algorithm):
    """Keeps several models. Each client trains the one with the least loss on its training rows.

    A model becomes the mean of its clients' weights. One that nobody has chosen for `patience`
    rounds starts again beside the most popular one. θ is a copy of the most popular model.
    """

    clusters: int
    patience: int | None

    def set_up(self, setup: Setup) -> None:
        self.sums_by_group, self.seed = self.clusters, setup.settings.seed
        self.model_size = setup.layout.size
        self.other_starts = [setup.random_weights(number) for number in range(1, self.clusters)]
        if self.clusters > 1:
            refuse_running_statistics(setup, "IFCA")

    def first_server_state(self, start: Tensor) -> dict[str, Tensor]:
        models = torch.stack([start, *(other.to(start) for other in self.other_starts)])
        # A model that starts at zero, or from a file, has no other random start.
        is_copy = (models[1:] == start).all(1, keepdim=True)
        noise = torch.randn(models[1:].shape, generator=torch.Generator().manual_seed(self.seed))
        models[1:] += is_copy * _NUDGE * noise.to(start)
        return {"models": models, "idle_rounds": start.new_zeros(self.clusters)}

    def client_update(self, clients: Clients) -> Update:
        cluster = self.best_cluster(clients)
        start = clients.server_state["models"][cluster]
        clients.restart(start)
        return {"delta": start - clients.train(), "group": cluster}

    def server_gradient(self, mean: dict[str, Tensor], server: Server) -> Tensor:
        models, idle_rounds = server.state["models"], server.state["idle_rounds"]
        models -= server.group_means["delta"]
        idle_rounds.add_(1).mul_(server.group_shares == 0)
        popular = models[server.group_shares.argmax()].clone()
        for cluster, rounds in enumerate(idle_rounds.tolist()):
            if self.patience and rounds >= self.patience:
                models[cluster], idle_rounds[cluster] = popular + _NUDGE * server.noise(), 0
        server.log["ifca/clusters"] = (server.group_shares > 0).sum()
        return server.start - popular

    def download_size(self, arrived: list[int], contacted: int) -> int:
        return contacted * self.clusters * self.model_size

    def personalize(self, clients: Clients) -> Tensor:
        return clients.server_state["models"][self.best_cluster(clients)]

    def best_cluster(self, clients: Clients) -> Tensor:
        losses = [clients.mean_loss(model) for model in clients.server_state["models"]]
        return torch.cat(losses, dim=1).argmin(1)

    def check(self, settings: Settings) -> list[str]:
        require_plain_server(settings, "IFCA")
        return []

    def memory_needed(self, settings: Settings, start: Tensor, cohort: int) -> dict[str, float]:
        return {f"{self.clusters:,} models (see algo.clusters)": 4 * self.clusters * start.nbytes}
