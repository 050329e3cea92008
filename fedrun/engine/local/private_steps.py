"""Take training steps whose gradient a stage makes private, as DP-SGD does."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedrun.contracts.stage import Stage
from fedrun.contracts.task import Task
from fedrun.engine.gradients.objective import BatchRows, Objective, StepResult
from fedrun.engine.local.batches import PoissonBatches
from fedrun.engine.local.example_gradients import ExampleGradients
from fedrun.engine.local.reading import RowReader, Wanted
from fedrun.errors import UsageError
from fedrun.parts.hooks import overrides
from fedrun.support import seeds


@dataclass
class PrivateSteps:
    """Asks the stage for each step's gradient, and is the `PrivateStep` that the stage gets."""

    stage: Stage
    objective: Objective
    batches: PoissonBatches
    reader: RowReader

    def __post_init__(self) -> None:
        settings, work = self.batches.settings, self.batches.work
        self._rngs = [seeds.generator(settings.seed, "step noise", work.round, i) for i in work.ids]
        self._inputs = self.objective.network.inputs
        expected = self.batches.expected_sizes[:, None]
        divisors = expected if settings.client.reduction == "mean" else np.ones_like(expected)
        self._divisors = self._inputs.upload(divisors, self._inputs.dtype)
        self._examples: ExampleGradients | None = None

    def gradient(self, weights: Tensor, batch: BatchRows, out: Tensor) -> StepResult:
        """Do what `Objective.gradient` does."""
        self._weights, self._batch = weights, batch
        self._losses = torch.zeros_like(batch.mask)
        total = self.stage.private_gradient(self)
        if getattr(total, "shape", None) != out.shape:
            name = type(self.stage).__name__
            raise UsageError(f"{name}.private_gradient must return [clients, parameters].")
        torch.div(total, self._divisors[batch.clients], out=out)
        return self._losses, None

    def noise(self) -> Tensor:
        rngs = self._rngs[self._batch.clients]
        noise = np.empty(self._weights.shape, np.float32)
        for rng, row in zip(rngs, noise, strict=True):
            rng.standard_normal(dtype=np.float32, out=row)
        return self._inputs.upload(noise, self._inputs.dtype)

    def sum_gradients(self, weigh: Callable[[Tensor], Tensor]) -> Tensor:
        batch, total = self._batch, self._weights.new_zeros(self._weights.shape)
        if self.objective.weighs_examples and not (batch.custom_loss or self.reader.changers):
            # Padding has the norm 0, for which the stage's weight may be infinite.
            def weigh_real_rows(norms: Tensor) -> Tensor:
                return weigh(norms).masked_fill(batch.mask == 0, 0)

            weighed = batch._replace(scale=batch.mask, weigh=weigh_real_rows)
            self._losses, _ = self.objective.gradient(self._weights, weighed, total, fill=True)
        else:
            for row in range(len(total)):
                self._add_gradients_of_client(row, weigh, total[row])
        return total

    def _add_gradients_of_client(
        self, row: int, weigh: Callable[[Tensor], Tensor], total: Tensor
    ) -> None:
        batch, problem = self._batch, self.objective.problem
        self._examples = self._examples or ExampleGradients(self.reader, for_training=True)
        position, length = batch.clients.start + row, batch.lengths[row]
        keys = None if batch.host_keys is None else batch.host_keys[row, :length]
        wanted = Wanted(position, batch.host_rows[row, :length], keys)
        buffers = {name: rows[position] for name, rows in problem.buffers.items()}
        loss = batch.custom_loss and batch.custom_loss.for_clients(slice(row, row + 1))
        done = 0
        for losses, gradients, targets in self._examples.of_rows(
            self._weights[row], buffers, wanted, loss
        ):
            total.addmv_(gradients.T, weigh(gradients.norm(dim=1)))
            self._losses[row, done : done + len(losses)] = losses
            done += len(losses)
            if problem.targets is None and overrides(problem.task, Task, "sizes"):
                # Until it was read, each row of a Dataset counted as one example.
                sizes = torch.cat([problem.task.sizes(of_row) for of_row in targets])
                self.batches.examples += sizes.sum().item() - len(losses)
