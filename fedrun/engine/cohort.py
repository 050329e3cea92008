"""Training a cohort: chunk by chunk into running sums, then one reduction over the ranks."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedrun.algorithms.base import Algorithm
from fedrun.data.examples import Examples
from fedrun.engine.gradients.module import ModuleObjective, ReplayedObjective
from fedrun.engine.gradients.objective import LinearObjective, Objective
from fedrun.engine.gradients.subspace import SubspaceObjective
from fedrun.engine.local.batches import Batches
from fedrun.engine.local.clients import LocalClients
from fedrun.engine.local.workspace import Workspace
from fedrun.engine.machine.ranks import Ranks
from fedrun.engine.plan import Plan, share_of
from fedrun.engine.state import Named, State
from fedrun.errors import UsageError
from fedrun.support import seeds
from fedrun.tasks import TASKS


@dataclass(frozen=True)
class Trained:
    """What a cohort sends back."""

    mean: Named  # of each value that the algorithm returned
    buffers: Named
    clients: dict[int, Named]  # the new state of the cohort's clients
    share: float  # the cohort's part of all clients' weight
    metrics: dict[str, float]


class Trainer:
    def __init__(self, plan: Plan, algorithm: Algorithm, ranks: Ranks) -> None:
        self.plan, self.algorithm, self._ranks = plan, algorithm, ranks
        self._workspace = Workspace()
        sizes = plan.data.sizes
        self._weights = sizes if plan.settings.server.weighting == "size" else np.ones_like(sizes)
        self._total_weight = int(self._weights.sum())

    def train(self, state: State, cohort: Sequence[int]) -> Trained:
        data, ranks = self.plan.data, self._ranks
        cohort = sorted(cohort, key=lambda client: (-data.sizes[client], client))
        weight = int(self._weights[cohort].sum())
        fixed_work = self.plan.settings.client.steps_per_epoch
        work = np.ones(len(cohort)) if fixed_work else data.sizes[cohort]

        sums: Named = {}
        client_states: dict[int, Named] = {}
        for chunk in self.plan.chunks(share_of(ranks.rank, ranks.size, cohort, work)):
            clients, update = self.train_chunk(
                state, chunk, data.of_clients(chunk), data.sizes[chunk]
            )
            add_chunk(sums, state, clients, update, self._weights[chunk] / weight)
            for row, client in enumerate(chunk if clients.state else ()):
                client_states[client] = {
                    name: value[row].to("cpu", copy=True) for name, value in clients.state.items()
                }
        sums = ranks.sum(sums, state.weights.device)
        if self.algorithm.client_state:
            client_states = {
                c: own for part in ranks.gather(client_states) for c, own in part.items()
            }

        square = _squares(sums["delta"]).item()
        spread = sums.pop("_squares").item() - square if len(cohort) > 1 else 0.0
        loss, examples = sums.pop("_loss").tolist()
        metrics = {
            "train/loss": loss / max(examples, 1),
            "update/norm": square**0.5,
            "update/drift": max(spread, 0.0) ** 0.5,
        }
        buffers = _changed(state.buffers, sums.pop("_buffers")) if state.buffers else {}
        metrics |= {name: sums[name].item() for name in sorted(sums) if "/" in name}
        return Trained(sums, buffers, client_states, weight / self._total_weight, metrics)

    @torch.no_grad()
    def train_chunk(
        self, state: State, ids: Sequence[int], examples: Examples, sizes: np.ndarray
    ) -> tuple[LocalClients, Named]:
        """Run the algorithm on some clients at once."""
        plan, settings, network = self.plan, self.plan.settings, self.plan.network
        common = network, TASKS[plan.data.task], examples, state
        objective: Objective
        if sizes[0] <= plan.subspace_rows:
            objective = SubspaceObjective(*common, sizes)
        elif network.is_linear:
            objective = LinearObjective(*common)
        else:
            kind = ReplayedObjective if plan.is_replayed else ModuleObjective
            objective = kind(*common, self._workspace, len(ids))
        keyed = bool(network.dropout or (plan.data.images and plan.data.images.augment))
        batches = Batches(settings, network.inputs, state.round + 1, ids, sizes, plan.padded, keyed)
        clients = LocalClients(settings, state, ids, sizes, objective, batches, self._workspace)
        for name in self.algorithm.client_state:
            clients.state[name] = state.weights.new_zeros(len(ids), len(state.weights))
            for row, client in zip(clients.state[name], ids, strict=True):
                if client in state.clients:
                    row.copy_(state.clients[client][name])

        if settings.targets:
            seeds.seed_globally(settings.seed, "client", clients.round, ids[0])
        shared = [state.weights, *state.server.values()]
        versions = [tensor._version for tensor in shared]
        update = self.algorithm.client_update(clients)
        if versions != [tensor._version for tensor in shared]:
            raise UsageError(
                "client_update changed clients.start or clients.server_state in place."
            )
        kept = {name: tuple(getattr(value, "shape", ())) for name, value in clients.state.items()}
        if kept != dict.fromkeys(self.algorithm.client_state, (len(ids), len(clients.start))):
            raise UsageError(
                "clients.state must hold a [clients, parameters] tensor for each name in the "
                f"algorithm's client_state, and nothing else. It holds {kept}."
            )
        return clients, _per_client(update, clients)


def add_chunk(
    sums: Named, state: State, clients: LocalClients, update: Named, shares: np.ndarray
) -> None:
    """Add a chunk's weighted values to `sums`. The engine's own have names that start with _."""
    objective = clients.objective
    upload = objective.network.inputs.upload
    q = upload(shares)
    small = {
        "_loss": torch.stack([clients.loss, upload(np.array(float(clients.batches.examples)))]),
        "_squares": q @ _squares(update["delta"]),
    }
    if state.buffers:
        # Changes are averaged, so that a buffer which no client touched keeps its every bit.
        before, after = _joined(state.buffers, 1), _joined(objective.buffers, len(shares))
        small["_buffers"] = q @ (after - before).masked_fill_(after == before, 0)
    for name, value in update.items():
        if value.shape[1:] == clients.start.shape and "/" not in name:
            sums[name] = objective.weighted_sum(q.to(value.dtype), value, sums.get(name))
        else:
            small[name] = torch.tensordot(q, value.double(), 1)
    for name, value in small.items():
        sums[name] = sums[name] + value if name in sums else value


def _per_client(update: object, clients: LocalClients) -> Named:
    count, start = len(clients.ids), clients.start
    delta = update.get("delta") if isinstance(update, dict) else None
    if not isinstance(update, dict) or getattr(delta, "shape", None) != (count, len(start)):
        raise UsageError('client_update must return {"delta": a [clients, parameters] tensor}.')
    checked = {}
    for name, value in update.items():
        if not isinstance(value, Tensor):
            value = start.new_full((count,), value)
        if value.ndim == 0 and count == 1:
            value = value[None]
        if value.shape[:1] != (count,) or ("/" in name and value.numel() != count):
            raise UsageError(
                f"client_update's '{name}' has the shape {list(value.shape)}. It needs a row for "
                f"each of the {count} clients (reduce with dim=1); a tag's row is one number."
            )
        checked[name] = value.to(start.dtype)
    return checked


def _squares(vectors: Tensor) -> Tensor:
    """Squared norms, piece by piece: one float32 sum over millions of terms loses digits."""
    pieces = [piece.norm(dim=-1) for piece in vectors.split(2**15 if vectors.is_cpu else 2**30, -1)]
    return torch.stack(pieces).double().square().sum(0)


def _joined(buffers: Named, clients: int) -> Tensor:
    return torch.cat([buffer.reshape(clients, -1).double() for buffer in buffers.values()], dim=1)


def _changed(buffers: Named, change: Tensor) -> Named:
    values = (_joined(buffers, 1)[0] + change).split([old.numel() for old in buffers.values()])
    return {
        name: (new if old.is_floating_point() else new.round())
        .to(old.dtype, copy=True)
        .view(old.shape)
        for (name, old), new in zip(buffers.items(), values, strict=True)
    }
