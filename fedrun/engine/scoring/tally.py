"""What a task has counted over some rows, and the scores that follow from it."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from fedrun.contracts.part import Named
from fedrun.contracts.task import Task
from fedrun.engine.machine.ranks import Ranks
from fedrun.support.tags import lower_is_better

Scores = dict[str, float]


class Tally:
    """With `clients`, each row metric is also totalled by the rows' owners."""

    def __init__(self, task: Task, clients: int = 0) -> None:
        self._task, self._clients = task, clients
        self.counts: Named = {}
        self._totals: Named = {}
        self._sizes: Named = {}
        self._samples: list[Named] = []

    @property
    def examples(self) -> float:
        return self._sizes["examples"].sum().item() if self._sizes else 0.0

    def add(self, outputs: Tensor, targets: Tensor, owner: np.ndarray | None) -> None:
        task = self._task
        owner = owner if self._clients and owner is not None else np.zeros(len(targets), int)

        def by_client(values: Tensor) -> Tensor:
            weights = values.cpu().double().numpy()
            return torch.tensor(np.bincount(owner, weights, max(self._clients, 1)))

        counts = task.counts(outputs, targets)
        _add(self.counts, {k: torch.as_tensor(v).double().cpu() for k, v in counts.items()})
        rows = {"loss": task.loss(outputs, targets)} | task.row_metrics(outputs, targets)
        _add(self._totals, {name: by_client(values) for name, values in rows.items()})
        _add(self._sizes, {"examples": by_client(task.sizes(targets))})
        if samples := task.samples(outputs, targets):
            self._samples.append({name: own.to("cpu", copy=True) for name, own in samples.items()})

    def merge(self, other: "Tally") -> None:
        _add(self.counts, other.counts)
        _add(self._totals, other._totals)
        _add(self._sizes, other._sizes)
        self._samples += other._samples

    def join(self, ranks: Ranks) -> None:
        own = self.counts, self._totals, self._sizes
        self.counts, self._totals, self._sizes = ranks.sum(own, torch.device("cpu"))
        self._samples = [part for theirs in ranks.gather(self._samples) for part in theirs]

    def scores(self) -> Scores:
        examples, scores = self._sizes["examples"].numpy(), {}
        for name in sorted(self._totals, reverse=True):
            by_client = self._totals[name].numpy()
            scores[name] = float(by_client.sum() / examples.sum())
            if self._clients:
                means = by_client[examples > 0] / examples[examples > 0]
                scores |= across_clients(name, means.tolist(), self._task.metric_directions)
        names = self._samples[0] if self._samples else ()
        samples = {name: torch.cat([part[name] for part in self._samples]) for name in names}
        metrics = self._task.metrics(self.counts | samples)
        # An undefined score is left out. A model that has diverged shows in the loss.
        return scores | {k: float(v) for k, v in metrics.items() if not math.isnan(float(v))}

    @property
    def row_metrics(self) -> list[str]:
        return sorted(self._totals, reverse=True)


def across_clients(name: str, values: Sequence[float], directions: Mapping[str, str]) -> Scores:
    worst_first = np.sort(values)[:: -1 if lower_is_better(name, directions) else 1]
    return {
        f"client_mean_{name}": float(np.mean(values)),
        f"client_median_{name}": float(np.median(values)),
        f"client_worst_tenth_{name}": float(worst_first[: math.ceil(len(values) / 10)].mean()),
    }


def _add(sums: Named, values: Named) -> None:
    for name, value in values.items():
        sums[name] = sums.get(name, 0) + value
