"""The global model on a whole split. Ranks share out the batches and pool their counts."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedrun.contracts.part import Named
from fedrun.contracts.task import Task
from fedrun.data.examples import Split
from fedrun.engine.machine.ranks import Ranks
from fedrun.engine.network.inputs import SparseRows
from fedrun.engine.plan import Plan
from fedrun.engine.state import State
from fedrun.parts.usercode import seed_own_code
from fedrun.support import seeds
from fedrun.support.tags import lower_is_better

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
    """It scores the splits that it is given, by name."""

    def __init__(self, plan: Plan, task: Task, splits: dict[str, Split], ranks: Ranks) -> None:
        settings, data, network = plan.settings, plan.data, plan.network
        self._settings, self._network, self._task, self._ranks = settings, network, task, ranks
        self._stays_sparse = data.is_sparse and network.is_linear
        self._features = 0 if self._stays_sparse else math.prod(data.input_shape)
        values = 1e6 if network.inputs.device.type == "cpu" else 64e6
        self._batch_rows = int(
            np.clip(values / max(network.cost.widest, self._features, 1), 32, 8192)
        )
        self._passes = {
            name: _Pass(split, self._subset(name, split)) for name, split in splits.items()
        }
        self.test_counts: Named = {}  # of the latest pass over the test split

    def is_due(self, round: int) -> bool:
        return round % self._settings.eval.every == 0 or round == self._settings.rounds

    def measure(self, state: State) -> dict[str, float]:
        passes = dict(self._passes)
        if self._settings.eval.final and state.round == self._settings.rounds:
            for name, tag in {"test": "final", "val": "final/val"}.items():
                if name in self._passes:
                    passes[tag] = _Pass(self._passes[name].split, None)
        seed_own_code(self._settings, "evaluation", state.round)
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

    def _scores(self, state: State, one: _Pass, per_client: bool) -> tuple[dict[str, float], Named]:
        clients = one.split.client_count if per_client else 0
        own = self._tally(state, one, clients)
        counts, totals, sizes = self._ranks.sum(own, torch.device("cpu"))
        examples = sizes["examples"].numpy()
        scores = {}
        for name in sorted(totals, reverse=True):
            by_client = totals[name].numpy()
            scores[name] = float(by_client.sum() / examples.sum())
            if clients:
                means = by_client[examples > 0] / examples[examples > 0]
                is_cost = lower_is_better(name, self._task.metric_directions)
                scores |= _across_clients(name, means, is_cost)
        metrics = {name: float(value) for name, value in self._task.metrics(counts).items()}
        return scores | metrics, counts

    @torch.no_grad()
    def _tally(self, state: State, one: _Pass, clients: int) -> list[Named]:
        """This rank's counts, its totals of each row metric by client, and its examples by client.

        Without `clients`, all rows count as one client's.
        """
        task = self._task
        counts: Named = {}
        totals: Named = {}
        sizes: Named = {}

        def add(sums: Named, name: str, value: Tensor) -> None:
            sums[name] = sums.get(name, 0) + value

        def by_client(owner: np.ndarray, values: Tensor) -> Tensor:
            return torch.tensor(np.bincount(owner, values.cpu().double().numpy(), max(clients, 1)))

        for outputs, targets, owner in self._outputs(state, one):
            for name, value in task.counts(outputs, targets).items():
                add(counts, name, torch.as_tensor(value).double())
            owner = owner if clients and owner is not None else np.zeros(len(targets), int)
            rows = {"loss": task.loss(outputs, targets)} | task.row_metrics(outputs, targets)
            for name, values in rows.items():
                add(totals, name, by_client(owner, values))
            add(sizes, "examples", by_client(owner, task.sizes(targets)))
        return [{name: value.cpu() for name, value in counts.items()}, totals, sizes]

    def _outputs(self, state: State, one: _Pass) -> Iterator[tuple[Tensor, Tensor, Any]]:
        """Each batch's outputs, targets and clients."""
        network = self._network
        network.module.eval()
        tensors = network.layout.views(state.weights)
        if not self._stays_sparse:
            network.bind_copy(state.weights, state.buffers)
        for x, targets, owner in self._batches(one):
            if isinstance(x, SparseRows):
                yield (x @ tensors["weight"].T).add_(tensors.get("bias", 0)), targets, owner
            else:  # A copy, in case the module changes its input in place.
                yield network(network.inputs.features(x.clone())), targets, owner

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


def _across_clients(name: str, values: np.ndarray, is_cost: bool) -> dict[str, float]:
    worst_first = np.sort(values)[::-1] if is_cost else np.sort(values)
    return {
        f"client_median_{name}": float(np.median(values)),
        f"client_worst_tenth_{name}": float(worst_first[: math.ceil(len(values) / 10)].mean()),
    }
