"""The `Clients` object through which an algorithm trains and evaluates a chunk of clients."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedrun.contracts.batch import Batch, Loss
from fedrun.contracts.clients import OfWeights
from fedrun.contracts.part import Named
from fedrun.contracts.stage import Stage
from fedrun.engine import checks
from fedrun.engine.gradients.custom_loss import CustomLoss
from fedrun.engine.gradients.objective import Objective
from fedrun.engine.local import curvature, paths
from fedrun.engine.local.batches import Batches, ChunkWork, PoissonBatches, steps_per_epoch
from fedrun.engine.local.measuring import Measurer
from fedrun.engine.local.private_steps import PrivateSteps
from fedrun.engine.local.reading import RowReader
from fedrun.engine.local.step_rule import GradientHook, StepRule
from fedrun.engine.local.steps import Stepper
from fedrun.errors import UsageError
from fedrun.support import seeds


class UnequalSteps(Exception):
    """Raised if clients need different numbers of hook calls. `parts` holds the split chunk."""

    def __init__(self, parts: list[ChunkWork]) -> None:
        self.parts = parts


class LocalClients:
    """Implements `fedrun.Clients`; see there for the methods."""

    def __init__(
        self,
        objective: Objective,
        reader: RowReader,
        make_batches: Callable[[], Batches],
        *,
        all_targets: Callable[[], Tensor],  # returns the targets of all the chunk's rows
        may_count_calls: bool,  # whether the algorithm's hooks may keep state between calls
        private_stage: Stage | None,  # the stage that defines `private_gradient`
        first_weights: Tensor,
        state: Named,
        server_state: Named,
    ) -> None:
        plan, work, batches = reader.plan, reader.work, make_batches()
        self.objective, self.batches = objective, batches
        self._plan, self._config, self._reader = plan, plan.settings.client, reader
        self._make_batches, self._all_targets = make_batches, all_targets
        self._may_count_calls = may_count_calls
        self.ids, self.round, self.layout = work.ids, work.round, plan.network.layout
        self.may_stop_early = work.max_steps is not None
        self.start, self.state, self.server_state = objective.start, state, server_state
        self.cohort = plan.settings.cohort_size(len(plan.data.sizes))
        self.epochs = self._config.epochs
        private = None
        if private_stage and isinstance(batches, PoissonBatches):
            private = PrivateSteps(private_stage, objective, batches, reader)
        self.stepper = Stepper(plan, objective, batches, private)
        self.stepper.reset(first_weights)
        self.lr, self.momentum = self.stepper.lr, self.stepper.optimizer.momentum

    @property
    def weights(self) -> Tensor:
        return self.stepper.weights.clone()

    @property
    def sizes(self) -> Tensor:
        return self._upload(self.batches.sizes[:, None])

    @property
    def shares(self) -> Tensor:
        if self._plan.hides_sizes:
            raise checks.sizes_are_private("clients.shares")
        return self._upload(self.batches.work.sizes[:, None] / self._plan.data.sizes.sum())

    @property
    def loss_scale(self) -> Tensor:
        if self._config.reduction == "mean":
            return self._upload(np.ones((len(self.ids), 1)))
        batches_per_pass = np.ceil(self.batches.work.sizes / self.batches.batch_size)
        return self._upload((self.batches.sizes / batches_per_pass)[:, None])

    @property
    def label_counts(self) -> Tensor:
        if self.stepper.private:
            raise checks.rows_are_private("The algorithm counts each client's labels")
        data, task = self._plan.data, self.objective.problem.task
        if not data.can_count_labels:
            raise UsageError("The algorithm counts labels, and this data's targets are no classes.")
        outputs = max(self.objective.network.inputs.outputs, len(data.labels or ()))
        by_client = self._all_targets().split(self.batches.work.sizes.tolist())
        counts = [task.label_counts(targets, outputs) for targets in by_client]
        return torch.stack(counts).to(self.start.dtype)

    @property
    def steps(self) -> Tensor:
        return self._upload(self.batches.steps[:, None])

    @property
    def is_stepping(self) -> Tensor:
        is_stepping = np.zeros((len(self.ids), 1), bool)
        for batch in self.stepper.current:
            is_stepping[batch.clients] = True
        return self.objective.network.inputs.upload(is_stepping)

    def noise(self) -> Tensor:
        self._refuse_in_subspace("Noise")
        return self._upload(np.stack([rng.normal(size=len(self.start)) for rng in self._rngs]))

    def restart(self, weights: Tensor) -> None:
        self.stepper.reset(self.stepper.expand(weights, "The weights given to clients.restart"))
        self.batches.rewind()
        for name, buffer in self.objective.buffers.items():
            buffer.copy_(self.objective.problem.buffers[name])

    def train(
        self,
        epochs: int | None = None,
        correction: OfWeights | None = None,
        average: bool = False,
        *,
        loss: Loss | None = None,
        references: Mapping[str, Tensor] | None = None,
        gradient: GradientHook | None = None,
        only: Tensor | None = None,
        pull: tuple[Tensor | float, Tensor] | None = None,
        offset: Tensor | None = None,
        momentum: bool = True,
    ) -> Tensor:
        if any([correction, loss, gradient]) and self._may_count_calls:
            self._check_equal_calls(has_loss=loss is not None)
        self._leave_outdated_trace(has_references=bool(references))
        expand = self.stepper.expand
        if only is not None:
            self._refuse_in_subspace("A mask")
            only = expand(only, "clients.train's only").bool()
        if pull is not None:
            pull = pull[0], expand(pull[1], "The anchor of clients.train's pull")
        if offset is not None:
            offset = expand(offset, "clients.train's offset")
        custom_loss = self._wrap_loss(loss, references or {}) if loss else None
        rule = StepRule(custom_loss, gradient, correction, pull, offset, only)
        self.stepper.optimizer.momentum = self.momentum if momentum else 0.0
        return self.stepper.run(self.epochs if epochs is None else epochs, rule, average)

    def mean_loss(self, weights: Tensor | None = None) -> Tensor:
        return self.measurer.mean_loss(self._weights_to_measure(weights))

    def evaluate(self, function: Callable[[Batch], Any], weights: Tensor | None = None) -> Any:
        weights = self._weights_to_measure(weights)
        return self.measurer.evaluate(function, weights, self._label_counts_if_any())

    def batch_gradient(self, weights: Tensor | None = None) -> Tensor:
        weights = self._weights_to_measure(weights)
        self._leave_outdated_trace()
        return self.stepper.gradients(
            weights, self._make_batches().first_batches(self._plan.padded)
        )

    def sum_example_gradients(
        self, function: Callable[[Tensor], Any], weights: Tensor | None = None
    ) -> Any:
        return self.measurer.sum_example_gradients(function, self._weights_to_measure(weights))

    def gauss_newton(self, weights: Tensor | None = None) -> Tensor:
        return curvature.full(self.measurer, self._weights_to_measure(weights))

    def gauss_newton_diagonals(self, weights: Tensor | None = None) -> dict[str, Tensor]:
        return curvature.diagonals(self.measurer, self._weights_to_measure(weights))

    def kronecker_factors(self, weights: Tensor | None = None) -> dict[str, tuple[Tensor, Tensor]]:
        return curvature.kronecker_factors(self.measurer, self._weights_to_measure(weights))

    def _weights_to_measure(self, weights: Tensor | None) -> Tensor:
        if self.stepper.private:
            raise checks.rows_are_private("A part evaluates a model on each client's rows")
        self._refuse_in_subspace("Evaluating a model")
        if weights is None:
            return self.stepper.weights
        return self.stepper.expand(weights, "The weights to evaluate")

    def _leave_outdated_trace(self, has_references: bool = False) -> None:
        """Run the module as it is written from now on, if a user's algorithm has changed it."""
        plan, problem = self._plan, self.objective.problem
        if problem.form is None or self._is_in_subspace:
            return
        holds = plan.settings.algo.is_built_in or paths.trace_holds(plan, problem.sizes)
        if holds and has_references:  # They run in evaluation mode.
            holds = paths.trace_holds(plan, problem.sizes, training=False)
        if not holds:
            self.objective = self.stepper.objective = paths.as_written(plan, self.objective)
            if self.stepper.private:
                self.stepper.private.objective = self.objective
            vars(self).pop("measurer", None)

    def _check_equal_calls(self, has_loss: bool) -> None:
        work = self.batches.work
        # A hook is called once per step, but a loss once for each length of batch in the step.
        values = work.sizes if has_loss else steps_per_epoch(self._config, work.sizes)
        if len(parts := work.split_by(values)) > 1:
            raise UnequalSteps(parts)

    def _wrap_loss(self, loss: Loss, references: Mapping[str, Tensor]) -> CustomLoss:
        self._refuse_in_subspace("A loss of your own")
        expanded = {
            name: self.stepper.expand(weights, f"references['{name}']")
            for name, weights in references.items()
        }
        task, counts = self.objective.problem.task, self._label_counts_if_any()
        return CustomLoss(loss, task, counts, expanded, keeps_nothing=not self._may_count_calls)

    def _label_counts_if_any(self) -> Tensor | None:
        can_count = self._plan.data.can_count_labels and not self.stepper.private
        return self.label_counts if can_count else None

    @property
    def _is_in_subspace(self) -> bool:
        return self.start is not self.objective.problem.weights

    def _refuse_in_subspace(self, what: str) -> None:
        if self._is_in_subspace:
            raise UsageError(f"{what} leaves a client's subspace. Remove `subspace = True`.")

    @cached_property
    def measurer(self) -> Measurer:
        return Measurer(self.objective, self._reader)

    @cached_property
    def _rngs(self) -> list[np.random.Generator]:
        seed = self._plan.settings.seed
        return [seeds.generator(seed, "noise", self.round, client) for client in self.ids]

    def _upload(self, values: np.ndarray) -> Tensor:
        return self.objective.network.inputs.upload(values, self.start.dtype)
