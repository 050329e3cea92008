"""The `Clients` object through which an algorithm trains a chunk of clients."""

from collections.abc import Callable, Mapping
from functools import cached_property
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from fedrun.contracts.algorithm import Loss, OfWeights
from fedrun.contracts.part import Named
from fedrun.engine import checks
from fedrun.engine.gradients.custom_loss import CustomLoss
from fedrun.engine.gradients.objective import BatchRows, ByParameter, Objective, StepResult
from fedrun.engine.gradients.perceptron import PerceptronObjective
from fedrun.engine.local.batches import Batches, ChunkWork, steps_per_epoch
from fedrun.engine.local.optimizers import OPTIMIZERS, client_lr
from fedrun.engine.local.plan import Plan
from fedrun.engine.state import clone_tensors
from fedrun.errors import UsageError
from fedrun.support import seeds

_Hook = Callable[[Tensor, OfWeights], Tensor]  # the `gradient` argument of `Clients.train`


class UnequalSteps(Exception):
    """Raised if clients need different numbers of hook calls. `parts` holds the split chunk."""

    def __init__(self, parts: list[ChunkWork]) -> None:
        self.parts = parts


class LocalClients:
    """Implements `fedrun.Clients`; see there for the methods. It never waits for the device."""

    def __init__(
        self,
        plan: Plan,
        objective: Objective,
        batches: Batches,
        *,
        all_targets: Callable[[], Tensor],  # returns the targets of all the chunk's rows
        may_count_calls: bool,  # whether the algorithm's hooks may keep state between calls
        first_weights: Tensor,
        state: Named,
        server_state: Named,
    ) -> None:
        self.objective, self.batches = objective, batches
        self._plan, self._config = plan, plan.settings.client
        self._may_count_calls, self._all_targets = may_count_calls, all_targets
        self.ids, self.round = batches.work.ids, batches.work.round
        self.may_stop_early = batches.work.max_steps is not None
        self.start, self.state, self.server_state = objective.start, state, server_state
        self.cohort = plan.settings.cohort_size(len(plan.data.sizes))
        self.epochs = self._config.epochs
        self.lr = client_lr(self._config, self.round, plan.settings.rounds)
        self._optimizer = OPTIMIZERS[self._config.optimizer](self._config, self.lr, objective)
        self.iterates = self._optimizer.weights
        self._reset(first_weights)
        self.momentum = self._optimizer.momentum

    @property
    def weights(self) -> Tensor:
        return self.iterates.clone()

    @property
    def sizes(self) -> Tensor:
        return self._upload(self.batches.sizes[:, None])

    @property
    def shares(self) -> Tensor:
        if self._plan.settings.data.protect is True:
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

    def noise(self) -> Tensor:
        self._refuse_in_subspace("Noise")
        return self._upload(np.stack([rng.normal(size=len(self.start)) for rng in self._rngs]))

    def restart(self, weights: Tensor) -> None:
        self._reset(self._expand_weights(weights, "The weights given to clients.restart"))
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
        gradient: _Hook | None = None,
    ) -> Tensor:
        epochs = self.epochs if epochs is None else epochs
        has_hook = any([correction, loss, gradient])
        if has_hook and self._may_count_calls:
            self._check_equal_calls(has_loss=loss is not None)
        config, padded = self._config, self._plan.padded
        has_extras = any([average, config.momentum, config.weight_decay, config.clip_norm])
        is_plain_sgd = config.optimizer == "sgd" and not (has_hook or has_extras)
        if is_plain_sgd and isinstance(self.objective, PerceptronObjective):
            steps = (step for _ in range(epochs) for step in self.batches.epoch(padded))
            self.loss += self.objective.run_sgd(self.iterates, chain.from_iterable(steps), self.lr)
            return self.weights

        custom_loss = self._wrap_loss(loss, references or {}) if loss else None
        steps_before = self.batches.steps.copy()
        total = torch.zeros_like(self.iterates) if average else None
        for _ in range(epochs):
            # A custom loss may compare the rows of a batch, so it must not see padding.
            for batches in self.batches.epoch(padded and not custom_loss, custom_loss):
                offset = correction(self.iterates).expand_as(self.iterates) if correction else None
                if gradient:
                    self._step_with_hook(batches, offset, gradient)
                else:
                    self._step(batches, offset)
                if total is not None:
                    for batch in batches:
                        total[batch.clients].add_(self.iterates[batch.clients])
        if total is None:
            return self.weights
        step_counts = self.batches.steps - steps_before
        for row in np.flatnonzero(step_counts == 0):  # These clients had stopped before this call.
            total[row] = self.iterates[row]
        return total.div_(self._upload(np.maximum(step_counts, 1)[:, None]))

    def _check_equal_calls(self, has_loss: bool) -> None:
        work = self.batches.work
        # A hook is called once per step, but a loss once for each length of batch in the step.
        values = work.sizes if has_loss else steps_per_epoch(self._config, work.sizes)
        if len(parts := work.split_by(values)) > 1:
            raise UnequalSteps(parts)

    def _reset(self, weights: Tensor) -> None:
        self.iterates.copy_(weights)
        self._optimizer.reset()
        self.loss = self.start.new_zeros((), dtype=torch.float64)  # summed over all rows seen

    def _step(self, batches: list[BatchRows], offset: Tensor | None) -> None:
        # Clipping, an offset and masked weight decay all work on the flat gradient.
        has_mask = self._optimizer.decay_mask is not None
        needs_flat = bool(self._config.clip_norm) or offset is not None or has_mask
        for batch in batches:
            losses, by_parameter = self._gradient(self.iterates, batch, fill=needs_flat)
            self.loss += losses.mul_(batch.mask).sum()
            self._update(batch.clients, by_parameter, offset)

    def _step_with_hook(self, batches: list[BatchRows], offset: Tensor | None, hook: _Hook) -> None:
        """Step on the hook's gradient. Only the first `gradient_at` updates loss and buffers."""
        gradients, buffers = self._optimizer.gradients, self.objective.buffers
        probe = self.objective.problem.workspace.vectors("probe", len(self.ids), self.start)
        first_call: dict[int, ByParameter | None] = {}  # by the index of the batch

        def gradient_at(weights: Tensor) -> Tensor:
            probe.copy_(self._expand_weights(weights, "The weights given to gradient_at"))
            gradients.zero_()  # Clients that have finished get a gradient of zero.
            saved_buffers = clone_tensors(buffers) if first_call else {}
            for index, batch in enumerate(batches):
                losses, by_parameter = self._gradient(probe, batch, fill=True)
                if index not in first_call:
                    first_call[index] = by_parameter
                    self.loss += losses.mul_(batch.mask).sum()
            for name, value in saved_buffers.items():
                buffers[name].copy_(value)
            return gradients.clone()

        result = hook(self.weights, gradient_at)
        gradients.copy_(self._expand_weights(result, "The result of clients.train's gradient"))
        for index, batch in enumerate(batches):
            self._update(batch.clients, first_call.get(index), offset)

    def _gradient(self, weights: Tensor, batch: BatchRows, fill: bool) -> StepResult:
        out = self._optimizer.gradients
        if len(batch.rows) < len(self.ids):
            weights, out = weights[batch.clients], out[batch.clients]
        return self.objective.gradient(weights, batch, out, fill)

    def _update(self, clients: slice, gradients: ByParameter | None, offset: Tensor | None) -> None:
        if max_norm := self._config.clip_norm:
            flat = self._optimizer.gradients[clients]
            flat *= (max_norm / (flat.norm(dim=1, keepdim=True) + 1e-6)).clamp_(max=1)
        if offset is not None:
            self._optimizer.gradients[clients].add_(offset[clients])
        self._optimizer.step(clients, gradients)

    def _wrap_loss(self, loss: Loss, references: Mapping[str, Tensor]) -> CustomLoss:
        self._refuse_in_subspace("A loss of your own")
        expanded = {
            name: self._expand_weights(weights, f"references['{name}']")
            for name, weights in references.items()
        }
        counts = self.label_counts if self._plan.data.can_count_labels else None
        return CustomLoss(loss, self.objective.problem.task, counts, expanded)

    def _expand_weights(self, weights: Tensor, what: str) -> Tensor:
        if getattr(weights, "shape", None) not in (self.start.shape, self.iterates.shape):
            raise UsageError(f"{what} must have the shape [clients, parameters] or [parameters].")
        return weights.to(self.start.dtype).contiguous().expand_as(self.iterates)

    def _refuse_in_subspace(self, what: str) -> None:
        if self.start is not self.objective.problem.weights:
            raise UsageError(f"{what} leaves a client's subspace. Remove `subspace = True`.")

    @cached_property
    def _rngs(self) -> list[np.random.Generator]:
        seed = self._plan.settings.seed
        return [seeds.generator(seed, "noise", self.round, client) for client in self.ids]

    def _upload(self, values: np.ndarray) -> Tensor:
        return self.objective.network.inputs.upload(values, self.start.dtype)
