"""Run a stored run's models on labelled rows, and tally the results block by block."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from scipy import sparse

from fedrun.config import catalog
from fedrun.engine.network.fit import explain_misfit, find_class_axis
from fedrun.engine.network.outputs import Call, fit_outputs
from fedrun.engine.scoring.tally import Scored, Tally
from fedrun.engine.setup.task import match_task_to_data
from fedrun.errors import UsageError
from fedrun.parts import build
from fedrun.runs import new_inputs
from fedrun.runs.folder import working_in
from fedrun.runs.stored_run import StoredRun
from fedrun.support import trees
from fedrun.support.trees import Tree


class Scorer:
    """Scores rows with the run's own task and task.metrics."""

    def __init__(self, trained: StoredRun, best: bool) -> None:
        self._trained, self._best, self._call = trained, best, Call(**trained.record["call"])
        self._dtype = torch.float64 if trained.settings.precision == "fp64" else torch.float32
        self.task = trained.task()
        self.task.to(torch.device("cpu"), self._dtype)
        match_task_to_data(self.task, trained.preparation, trained.settings)
        with working_in(trained.workdir):
            self._metrics = build.load_metrics(trained.settings.task)
        self._model: tuple[Any, Any] | None = None  # the owner and the model that were used last
        # These metrics are no means over rows, so their values would depend on the blocks.
        self.batch_dependent: set[str] = set()

    def tallies(
        self, x: Any, y: Any, rows: np.ndarray, owners: np.ndarray, blocks: np.ndarray
    ) -> Iterator[tuple[int, Tally]]:
        """Yield blocks with their tallies. `rows` index x; the others have an entry for each."""
        for owner in dict.fromkeys(owners):
            of_owner = np.flatnonzero(owners == owner)
            of_owner = of_owner[np.argsort(blocks[of_owner], kind="stable")]
            for batch in new_inputs.batches(of_owner, self._trained.preparation):
                tensors = self._run(owner, x, rows[batch], y[batch])
                starts = np.flatnonzero(np.diff(blocks[batch], prepend=-1)).tolist()
                tallies = self._tally_pieces(tensors, [*starts, len(batch)])
                self._check_means(tensors, len(batch), tallies)
                yield from zip(blocks[batch][starts].tolist(), tallies, strict=True)

    @torch.no_grad()
    def _run(self, owner: str | None, x: Any, rows: np.ndarray, y: Any) -> tuple[Tree, ...]:
        """Return the arguments of the task's hooks, followed by those of task.metrics."""
        if self._model is None or self._model[0] != owner:
            self._model = owner, self._trained.model(owner, self._best)
        model, task = self._model[1], self.task
        count = self._trained.record["outputs"] or self._trained.preparation.outputs
        inputs = new_inputs.to_inputs(self._trained, x, rows, model)
        labels = torch.tensor(y.toarray() if sparse.issparse(y) else y)
        labels = labels.to(self._dtype) if labels.is_floating_point() else labels
        args, kwargs = self._call.arguments(inputs)
        advice = new_inputs.misfit_advice(self._trained.preparation)
        with explain_misfit(inputs, "The model does not fit the file", advice):
            raw = model(*args, **kwargs)
        if any(tensor.isnan().any() for tensor in trees.tensors_in(raw)):
            raise UsageError(
                "The model gives NaN for some rows, which cannot be scored. fedrun predict shows "
                "which. Look for extreme values in them."
            )
        targets = task.targets(labels.clone(), count, self._dtype)
        expected = task.output_shape(targets, count)
        axis = find_class_axis(task, catalog.traits_of("task", self._trained.preparation.task))
        # A model may squeeze the axis of a single row.
        if len(rows) == 1 and isinstance(raw, torch.Tensor) and raw.shape[:1] != (1,):
            raw = raw[None]
        form = fit_outputs(raw, len(rows), expected, class_axis=axis, may_be_wider=False)
        if form is None:
            raise UsageError(
                f"The model gives {trees.describe(raw)}, and the labels need {expected}."
            )
        return form(raw, self._dtype), targets, raw, labels

    @torch.no_grad()
    def _tally(self, tensors: tuple[Tree, ...], rows: int) -> Tally:
        outputs, targets, raw, labels = trees.copy(tensors)  # A user's loss may change them.
        tally = Tally(self.task)
        with explain_misfit(labels, "The loss or task.metrics does not fit the file's labels"):
            extra = self._metrics(raw, labels) if self._metrics else {}
            tally.add(Scored(outputs, targets, rows, None, extra))
        return tally

    def _tally_pieces(self, tensors: tuple[Tree, ...], cuts: list[int]) -> list[Tally]:
        pieces = pairwise(cuts)
        return [
            self._tally(_cut(tensors, start, end, cuts[-1]), end - start) for start, end in pieces
        ]

    def _check_means(self, tensors: tuple[Tree, ...], rows: int, pieces: list[Tally]) -> None:
        """Note the metrics of a batch that differ from their mean over its pieces."""
        whole = self._tally(tensors, rows)
        if len(pieces) == 1 < rows:
            pieces = self._tally_pieces(tensors, [0, rows // 2, rows])
        for name, mean in whole.means.items():
            total = sum(piece.means[name] * piece.examples for piece in pieces)
            if not math.isclose(total / whole.examples, mean, rel_tol=1e-4, abs_tol=1e-6):
                self.batch_dependent.add(name)


def _cut(tensors: Tree, start: int, end: int, rows: int) -> Tree:
    return trees.map_tensors(lambda x: x[start:end] if x.shape[:1] == (rows,) else x, tensors)
