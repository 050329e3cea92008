"""The global model on a whole split. Ranks share out the batches and pool their counts."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedrun.config.schema import Settings
from fedrun.data.examples import FederatedData, Split
from fedrun.engine.machine.ranks import Ranks
from fedrun.engine.network.inputs import SparseRows
from fedrun.engine.network.network import Network
from fedrun.engine.state import Named, State
from fedrun.support import seeds
from fedrun.tasks import TASKS

_MOST_KEPT_BYTES = 1e9  # A split up to this size stays on the device.
_Batch = tuple[Tensor | SparseRows, Tensor, np.ndarray | None]  # inputs, targets, clients


@dataclass
class _Pass:
    split: Split
    rows: np.ndarray | None  # a fixed subset, or all
    kept: list[_Batch] | None = None

    def __len__(self) -> int:
        return len(self.split if self.rows is None else self.rows)


class Evaluator:
    def __init__(
        self, settings: Settings, data: FederatedData, network: Network, ranks: Ranks
    ) -> None:
        self._settings, self._data, self._network, self._ranks = settings, data, network, ranks
        self._task = TASKS[data.task]
        self._stays_sparse = data.is_sparse and network.is_linear
        self._features = 0 if self._stays_sparse else math.prod(data.input_shape)
        values = 1e6 if network.inputs.device.type == "cpu" else 64e6
        self._batch_rows = int(
            np.clip(values / max(network.cost.widest, self._features, 1), 32, 8192)
        )
        splits = data.held_out | ({"train": data.train} if settings.eval.train else {})
        self._passes = {
            name: _Pass(split, self._subset(name, split)) for name, split in splits.items()
        }
        self.test_counts: Named = {}  # of the latest pass over the test split

    def is_due(self, round: int) -> bool:
        return round % self._settings.eval.every == 0 or round == self._settings.rounds

    def measure(self, state: State) -> dict[str, float]:
        passes = dict(self._passes)
        if self._settings.eval.final and state.round == self._settings.rounds:
            for name, split in self._data.held_out.items():
                passes["final" if name == "test" else f"final/{name}"] = _Pass(split, None)
        if self._settings.targets:
            seeds.seed_globally(self._settings.seed, "evaluation", state.round)
        metrics: dict[str, float] = {}
        for name, one in passes.items():
            scores, counts = self._scores(state, one, per_client=name != "train")
            if name in ("test", "final"):
                self.test_counts = counts
            if name == "train":
                scores = {"global_loss": scores["loss"]}
            metrics |= {f"{name}/{key}": value for key, value in scores.items()}
        return metrics

    def estimated_seconds(self, state: State) -> float:
        """Of one evaluation, from the time that the first batches of each split take."""
        total = 0.0
        for one in self._passes.values():
            sample = _Pass(one.split, np.arange(min(len(one), 2 * self._batch_rows)))
            self._scores(state, sample, per_client=False)  # reads the rows, and warms up
            began = time.perf_counter()
            self._scores(state, sample, per_client=False)
            total += (time.perf_counter() - began) * len(one) / len(sample)
        return total

    @torch.no_grad()
    def _scores(self, state: State, one: _Pass, per_client: bool) -> tuple[dict[str, float], Named]:
        network, clients = self._network, one.split.client_count * per_client
        network.module.eval()
        tensors = network.layout.views(state.weights)
        if not self._stays_sparse:
            network.bind_copy(state)
        counts: Named = {}
        sums: dict[str, np.ndarray] = {}  # by client; without ids, all rows count as one client's
        for x, targets, owner in self._batches(one):
            if isinstance(x, SparseRows):
                outputs = (x @ tensors["weight"].T).add_(tensors.get("bias", 0))
            else:
                # A copy, in case the module changes its input in place.
                outputs = network(network.inputs.features(x.clone()))
            for name, value in self._task.counts(outputs, targets).items():
                counts[name] = counts.get(name, 0) + value.double()
            owner = owner if clients and owner is not None else np.zeros(len(targets), int)
            values = self._task.per_example(outputs, targets) | {"rows": torch.ones(len(targets))}
            for name, value in values.items():
                added = np.bincount(owner, value.cpu().double().numpy(), max(clients, 1))
                sums[name] = sums.get(name, 0) + added

        own = {k: v.cpu() for k, v in counts.items()} | {
            f"_{k}": torch.tensor(v) for k, v in sums.items()
        }
        counts = self._ranks.sum(own, torch.device("cpu"))
        rows = counts.pop("_rows").numpy()
        scores = {}
        for name in sorted((name[1:] for name in counts if name[0] == "_"), reverse=True):
            totals = counts.pop(f"_{name}").numpy()
            scores[name] = float(totals.sum() / rows.sum())
            if clients:
                scores |= _across_clients(name, totals[rows > 0] / rows[rows > 0])
        return scores | self._task.metrics(counts), counts

    def _batches(self, one: _Pass) -> Iterator[_Batch] | list[_Batch]:
        inputs, ranks = self._network.inputs, self._ranks
        first, end = (len(one) * rank // ranks.size for rank in (ranks.rank, ranks.rank + 1))

        def read(start: int) -> _Batch:
            rows = np.arange(start, min(start + self._batch_rows, end))
            examples = one.split.take(rows if one.rows is None else one.rows[rows])
            x = inputs.sparse(examples.x) if self._stays_sparse else inputs.stored(examples.x)
            return x, inputs.targets(examples.y), examples.client

        batches = map(read, range(first, end, self._batch_rows))
        row_bytes = (self._features + inputs.outputs) * inputs.dtype.itemsize
        if one.kept is None and (end - first) * row_bytes <= _MOST_KEPT_BYTES:
            one.kept = list(batches)
        return batches if one.kept is None else one.kept

    def _subset(self, name: str, split: Split) -> np.ndarray | None:
        most = self._settings.eval.max_examples
        if most is None or most >= len(split):
            return None
        rng = seeds.generator(self._settings.data_seed, f"{name} subset")
        return np.sort(rng.choice(len(split), most, replace=False))


def _across_clients(name: str, values: np.ndarray) -> dict[str, float]:
    worst_first = np.sort(values)[:: -1 if name == "loss" else 1]
    return {
        f"client_median_{name}": float(np.median(values)),
        f"client_worst_tenth_{name}": float(worst_first[: math.ceil(len(values) / 10)].mean()),
    }
