"""Accumulate a task's statistics over batches, and compute the metrics from them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedrun.contracts.part import Named
from fedrun.contracts.task import Task, per_row
from fedrun.engine.machine.ranks import Ranks
from fedrun.parts.hooks import overrides
from fedrun.support.tags import lower_is_better
from fedrun.support.trees import Tree

Scores = dict[str, float]


class Scored(NamedTuple):
    """A model's outputs for some rows, with all that is needed to score them."""

    outputs: Tree
    targets: Tree
    items: int  # the number of rows that were asked for
    clients: np.ndarray | None  # of each row
    extra_metrics: Mapping[str, Any]  # what task.metrics gives for them


class Tally:
    """Running totals for a task's metrics. Given a `client_count`, it also totals by client."""

    def __init__(self, task: Task, client_count: int = 0) -> None:
        self._task, self._client_count = task, client_count
        self.counts: Named = {}  # the sums of `Task.counts`
        self._totals: Named = {}  # the sums of the loss and of `Task.row_metrics`, by client
        self._sizes: Named = {}  # under "examples", the sums of `Task.sizes`, by client
        self._mixed: Named = {}  # has a key for each metric that was a mean over several clients
        self._samples: list[Named] = []  # the `Task.samples` of each batch

    @property
    def examples(self) -> float:
        return self._sizes["examples"].sum().item() if self._sizes else 0.0

    @property
    def row_metrics(self) -> list[str]:
        return sorted(self._totals, reverse=True)

    @property
    def means(self) -> Scores:
        """The loss and the other metrics that are means over the examples."""
        return {
            name: float(self._totals[name].numpy().sum()) / self.examples
            for name in self.row_metrics
        }

    @property
    def samples(self) -> Named:
        names = self._samples[0] if self._samples else ()
        return {name: torch.cat([batch[name] for batch in self._samples]) for name in names}

    def add(self, scored: Scored) -> None:
        task, (outputs, targets, items, row_clients, extra_metrics) = self._task, scored
        counts = task.counts(outputs, targets)
        _add(self.counts, {k: torch.as_tensor(v).double().cpu() for k, v in counts.items()})
        values = {"loss": task.loss(outputs, targets)} | task.row_metrics(outputs, targets)
        # A user's `collate` may drop items, or make several rows of one.
        rows = next((len(value) for value in values.values() if value.ndim), items)
        sizes = task.sizes(targets).cpu() if overrides(task, Task, "sizes") else torch.ones(rows)
        by_row = {name: per_row(value, rows) for name, value in values.items()}
        by_row |= {k: per_row(v, rows).cpu().double() * sizes for k, v in extra_metrics.items()}

        if row_clients is None or not self._client_count:
            row_clients = np.zeros(items, int)
        if row_clients.min() < row_clients.max():
            for name, value in (values | dict(extra_metrics)).items():
                if np.shape(value)[:1] != (items,):
                    self._mixed[name] = torch.ones(())
        row_clients = np.resize(row_clients, rows)

        def sum_by_client(values: Tensor) -> Tensor:
            weights = values.cpu().double().numpy()
            return torch.tensor(np.bincount(row_clients, weights, max(self._client_count, 1)))

        _add(self._totals, {name: sum_by_client(values) for name, values in by_row.items()})
        _add(self._sizes, {"examples": sum_by_client(sizes)})
        if samples := task.samples(outputs, targets):
            self._samples.append({k: v.to("cpu", copy=True) for k, v in samples.items()})

    def merge(self, other: "Tally") -> None:
        _add(self.counts, other.counts)
        _add(self._totals, other._totals)
        _add(self._sizes, other._sizes)
        self._mixed |= other._mixed
        self._samples += other._samples

    def merge_ranks(self, ranks: Ranks) -> None:
        sums = self.counts, self._totals, self._sizes, self._mixed
        self.counts, self._totals, self._sizes, self._mixed = ranks.sum(sums, torch.device("cpu"))
        self._samples = [batch for samples in ranks.gather(self._samples) for batch in samples]

    def scores(self) -> Scores:
        examples = self._sizes["examples"].numpy()
        scores = {}
        for name in self.row_metrics:
            by_client = self._totals[name].numpy()
            scores[name] = float(by_client.sum() / examples.sum())
            if self._client_count and name not in self._mixed:
                means = by_client[examples > 0] / examples[examples > 0]
                scores |= summarize_clients(name, means.tolist(), self._task.metric_directions)
        metrics = self._task.metrics(self.counts | self.samples)
        # An undefined metric is left out. If the model has diverged, the loss still shows it.
        defined = {k: float(v) for k, v in metrics.items() if not math.isnan(float(v))}
        return scores | {name: value for name, value in defined.items() if name not in scores}


def summarize_clients(name: str, values: Sequence[float], directions: Mapping[str, str]) -> Scores:
    worst_first = np.flip(np.sort(values)) if lower_is_better(name, directions) else np.sort(values)
    return {
        f"client_mean_{name}": float(np.mean(values)),
        f"client_median_{name}": float(np.median(values)),
        f"client_worst_tenth_{name}": float(worst_first[: math.ceil(len(values) / 10)].mean()),
    }


def _add(sums: Named, values: Named) -> None:
    for name, value in values.items():
        sums[name] = sums.get(name, 0) + value
