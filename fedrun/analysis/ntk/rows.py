"""Choose the training rows on which the empirical kernel is measured, and run models on them."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fedrun.analysis.ntk.assumptions import MAX_BYTES
from fedrun.config.schema import MAX_KERNEL_ROWS
from fedrun.data.examples import evenly_spaced
from fedrun.engine.local.batches import ChunkWork
from fedrun.engine.local.chunk import ChunkTrainer
from fedrun.engine.local.measuring import Measurer, ReadBatch
from fedrun.engine.local.reading import Wanted
from fedrun.engine.setup.experiment import Experiment
from fedrun.engine.state import State
from fedrun.errors import UsageError

_USUAL_SIDE = 500  # the kernel's side, which is rows times outputs, unless ntk.examples is set


def count_rows(experiment: Experiment) -> int:
    """Return the number of rows to measure on. Refuse one that is past the limits."""
    network, available = experiment.network, int(experiment.data.sizes.sum())
    outputs = network.output_format.values_per_row
    # The Jacobians at the global weights and at a client's weights are held together.
    by_memory = int(MAX_BYTES // (2 * outputs * network.initial_weights.nbytes))
    most = min(MAX_KERNEL_ROWS // outputs, by_memory)
    usual = max(1, min(_USUAL_SIDE // outputs, most))
    rows = min(experiment.settings.ntk.examples or usual, available)
    if rows > most:
        raise UsageError(
            f"The empirical kernel is too large for {rows:,} rows of {outputs:,} outputs and "
            f"{network.layout.size:,} weights. Its side, which is rows times outputs, may be "
            f"{MAX_KERNEL_ROWS:,}, and its Jacobians may take 4 GB. That allows {most:,} rows.",
            {"ntk.examples": most} if most else {},
        )
    return rows


class MeasuredRows:
    """Evenly spaced training rows, in the order of their clients, without augmentation."""

    def __init__(self, trainer: ChunkTrainer, count: int) -> None:
        data = trainer.plan.data
        positions = evenly_spaced(int(data.sizes.sum()), count)
        self.clients = np.searchsorted(data.offsets, positions, "right") - 1  # of each row
        self._examples = data.train.take(
            positions if data.indices is None else data.indices[positions]
        )
        self.trainer = replace(trainer, plan=replace(trainer.plan, why_no_subspace="measuring"))
        self._outputs = trainer.plan.network.output_format.values_per_row

    def outputs_and_residuals(self, state: State) -> tuple[Tensor, Tensor]:
        """Return the global model's outputs, and minus the loss's gradient in them, both flat."""
        measurer = self._measurer(state)
        results: list[Tensor] = []

        def record(batch: ReadBatch) -> tuple:
            logits, loss = measurer.logits_and_loss(batch)
            [gradient] = torch.autograd.grad(loss, logits)
            results.append(torch.stack([logits.detach().flatten(), -gradient.flatten()]))
            return ()

        with torch.enable_grad():
            measurer.sum_over_batches(state.model_weights[None], record)
        outputs, residuals = torch.cat(results, 1).double()
        return outputs, residuals

    def jacobian(self, state: State, weights: Tensor, rows: np.ndarray | None = None) -> Tensor:
        """Return J at these weights, [rows × outputs, parameters], by default for all rows."""
        wanted = Wanted(0, np.arange(len(self.clients)) if rows is None else rows)
        return self._measurer(state).jacobians(weights, wanted, self._outputs).flatten(0, 1)

    def _measurer(self, state: State) -> Measurer:
        work = ChunkWork(state.round, [0], np.array([len(self.clients)]))
        return self.trainer.make_clients(state, work, self._examples).measurer
