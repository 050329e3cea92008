"""Gossip, or decentralised SGD: Lian et al., Can Decentralized Algorithms Outperform Centralized
Algorithms?, NeurIPS 2017, with the Metropolis weights of Xiao and Boyd.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedrun import Algorithm, Clients, ClientState, Server, Settings, Setup, Update, UsageError
from fedrun.algorithms.graphs import count_parts, make_graph
from fedrun.algorithms.requirements import (
    refuse_compression,
    refuse_running_statistics,
    require_plain_server,
)

_MAX_CLIENTS = 10_000  # The graph is a dense matrix.


@dataclass
class Gossip(Algorithm):
    """There is no server. Each client trains its own weights, and averages with its neighbours.

    wᵢ ← ΣWᵢⱼwⱼ, where Wᵢⱼ = 1/(1 + max(degᵢ, degⱼ)) on an edge, and Wᵢᵢ is the rest. A client that
    misses a round neither trains nor mixes. The server's state only holds the simulation's models,
    and θ is their mean.
    """

    topology: str

    gathers_updates = True

    def set_up(self, setup: Setup) -> list[str]:
        refuse_running_statistics(setup, "Gossip")
        if len(setup.clients) > _MAX_CLIENTS:
            raise UsageError(f"Gossip is limited to {_MAX_CLIENTS:,} clients.")
        self.graph, self.model_size = make_graph(self.topology, setup), setup.layout.size
        parts = count_parts(self.graph)
        return [f"The graph falls into {parts} parts, which never mix."] if parts > 1 else []

    def first_server_state(self, start: Tensor) -> dict[str, Tensor]:
        return {"models": start.repeat(len(self.graph), 1)}

    def client_update(self, clients: Clients) -> Update:
        start = torch.stack([clients.server_state["models"][client] for client in clients.ids])
        clients.restart(start)
        return {"delta": start - clients.train()}

    def server_gradient(self, mean: dict[str, Tensor], server: Server) -> Tensor:
        models, ids = server.state["models"], server.ids
        edges = self.graph[np.ix_(ids, ids)]
        degrees = edges.sum(1)
        mixing = edges / (1 + np.maximum.outer(degrees, degrees))
        mixing += np.diag(1 - mixing.sum(1))
        models[ids] = torch.tensor(mixing).to(models) @ (models[ids] - server.updates["delta"])
        average = models.mean(0)
        server.log["gossip/disagreement"] = (models - average).square().sum(1).mean()
        server.upload_sizes["delta"] = degrees.mean() * self.model_size
        return server.start - average

    def download_size(self, arrived: list[int], contacted: int) -> int:
        return int(self.graph[np.ix_(arrived, arrived)].sum()) * self.model_size

    def personal_weights(self, weights: Tensor, state: ClientState) -> Tensor:
        models = state.server["models"]
        return models[state.id] if state.id < len(models) else weights

    def check(self, settings: Settings) -> list[str]:
        require_plain_server(settings, "Gossip")
        refuse_compression(settings, "Gossip sends whole weights to neighbours, and no delta")
        if settings.participation.traits.is_asynchronous:
            problem = "Gossip has no server that could buffer late updates."
            raise UsageError(problem, {"participation": "uniform"})
        return []

    def memory_needed(self, settings: Settings, start: Tensor, cohort: int) -> dict[str, float]:
        return {f"the models of {len(self.graph):,} clients": 3 * len(self.graph) * start.nbytes}
