"""The loop over a chunk's training steps."""

from collections.abc import Iterable
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from fedrun.engine import checks
from fedrun.engine.compiled.objective import CompiledObjective
from fedrun.engine.compiled.whole_steps import SgdState, WholeSteps
from fedrun.engine.gradients.objective import BatchRows, ByParameter, Objective, StepResult
from fedrun.engine.local.batches import Batches
from fedrun.engine.local.optimizers import OPTIMIZERS, SGD, client_lr
from fedrun.engine.local.plan import Plan
from fedrun.engine.local.private_steps import PrivateSteps
from fedrun.engine.local.reading import ReadBatches
from fedrun.engine.local.step_rule import GradientHook, StepRule
from fedrun.engine.state import clone_tensors
from fedrun.errors import UsageError
from fedrun.support import round_progress


class Stepper:
    """Holds a chunk's weights and optimiser, and takes steps. It never waits for the device."""

    def __init__(
        self, plan: Plan, objective: Objective, batches: Batches, private: PrivateSteps | None
    ) -> None:
        self._plan, self.objective, self._batches, self.private = plan, objective, batches, private
        self._config = config = plan.settings.client
        self.lr = client_lr(config, batches.work.round, plan.settings.rounds)
        self.optimizer = OPTIMIZERS[config.optimizer](config, self.lr, objective)
        self.weights = self.optimizer.weights
        self.current: list[BatchRows] = []  # the batches of the step that is being taken

    def reset(self, weights: Tensor) -> None:
        self.weights.copy_(weights)
        self.optimizer.reset()
        self.loss = self.weights.new_zeros((), dtype=torch.float64)  # summed over all rows seen

    def run(self, epochs: int, rule: StepRule, average: bool) -> Tensor:
        """Train, and return a copy of the last weights, or with `average` the steps' mean."""
        # A custom loss may compare the rows of a batch, so it must not see padding.
        padded = bool(self.private) or (self._plan.padded and not rule.loss)
        steps_before = self._batches.steps.copy()
        total = torch.zeros_like(self.weights) if average else None
        if whole_steps := self._whole_steps(rule, total):
            steps = chain.from_iterable(self._batches.epoch(padded) for _ in range(epochs))
            for block in whole_steps.blocks(steps):
                if (loss := whole_steps.take(block)) is None:
                    self._take_steps(block, rule, total)
                else:
                    self.loss += loss
                    round_progress.advance(len(block))
        else:
            if rule.only is not None:
                self.optimizer.reset()
            for _ in range(epochs):
                self._take_steps(self._batches.epoch(padded, rule.loss), rule, total)
            if rule.only is not None:
                self.optimizer.reset()
        if total is None:
            return self.weights.clone()
        step_counts = self._batches.steps - steps_before
        for row in np.flatnonzero(step_counts == 0):  # These clients had stopped before this call.
            total[row] = self.weights[row]
        upload = self.objective.network.inputs.upload
        return total.div_(upload(np.maximum(step_counts, 1)[:, None], total.dtype))

    def gradients(self, weights: Tensor, batches: list[BatchRows]) -> Tensor:
        """Return the gradients on one step's batches, and leave the buffers as they are."""
        buffers = self.objective.buffers
        saved_buffers = clone_tensors(buffers)
        self._fill_gradients(weights, batches)
        for name, value in saved_buffers.items():
            buffers[name].copy_(value)
        return self.optimizer.gradients.clone()

    def expand(self, weights: Tensor, what: str) -> Tensor:
        """Check a vector from the algorithm, and give it a row for each client."""
        if getattr(weights, "shape", None) not in (self.weights.shape[1:], self.weights.shape):
            raise UsageError(f"{what} must have the shape [clients, parameters] or [parameters].")
        return weights.to(self.weights).contiguous().expand_as(self.weights)

    def _take_steps(
        self, steps: Iterable[list[BatchRows]], rule: StepRule, total: Tensor | None
    ) -> None:
        """Step with PyTorch's optimiser, and add the weights after each step to `total`."""
        frozen = None if rule.only is None else self.weights.clone()
        for step, batches in enumerate(steps):
            self.current = batches
            self._step(step, rule)
            round_progress.advance(1)
            if rule.only is not None and frozen is not None:  # This undoes weight decay.
                torch.where(rule.only, self.weights, frozen, out=self.weights)
            if total is not None:
                for batch in batches:
                    total[batch.clients].add_(self.weights[batch.clients])
        self.current = []

    def _whole_steps(self, rule: StepRule, total: Tensor | None) -> WholeSteps | None:
        """Return the compiled steps, unless the loss, the optimiser or the rule needs PyTorch."""
        objective, config, sgd = self.objective, self._config, self.optimizer
        loss = objective.problem.form and objective.problem.form.loss
        if not (isinstance(objective, CompiledObjective) and loss and isinstance(sgd, SGD)):
            return None
        extras = rule.loss, rule.gradient, rule.correction, rule.only, sgd.decay_mask
        if config.clip_norm or any(extra is not None for extra in extras):
            return None
        if (linear := rule.as_decay_and_offset(self.weights)) is None:
            return None
        decays, offset = linear
        state = SgdState(
            self.weights,
            sgd.velocity if sgd.momentum else None,
            offset=offset,
            total=total,
            decays=decays + config.weight_decay,
            lr=self.lr,
            momentum=sgd.momentum,
            is_nesterov=config.nesterov and sgd.momentum > 0,
        )
        are_read = isinstance(self._batches, ReadBatches)
        return WholeSteps(objective, loss, state, self._batches.batch_size, are_read)

    def _step(self, step: int, rule: StepRule) -> None:
        addition = rule.addition(self.weights)
        if rule.gradient:
            used = self._ask_hook(step, rule.gradient)
            for batch, by_parameter in zip(self.current, used, strict=True):
                self._update(batch.clients, by_parameter, addition, rule.only)
            return
        # Clipping, additions and masks all work on the flat gradient.
        flat_operands = self._config.clip_norm, addition, rule.only, self.optimizer.decay_mask
        needs_flat = any(operand is not None for operand in flat_operands)
        for batch in self.current:
            losses, by_parameter = self._gradient(self.weights, batch, fill=needs_flat)
            self.loss += losses.mul_(batch.mask).sum()
            self._update(batch.clients, by_parameter, addition, rule.only)

    def _ask_hook(self, step: int, hook: GradientHook) -> list[ByParameter | None]:
        """Call the algorithm's `gradient` function, and give its result to the optimiser.

        That function may call `gradient_at` several times. Only the first call counts in the
        logged loss, and changes the model's buffers.
        """
        used: list[ByParameter | None] = []  # for each batch, from the first call

        def gradient_at(weights: Tensor, *, second_batch: bool = False) -> Tensor:
            if self.private and (used or second_batch):
                raise checks.rows_are_private("The algorithm takes several gradients in one step")
            weights = self.expand(weights, "The weights given to gradient_at")
            if second_batch:
                return self.gradients(weights, self._batches.second_batches(step))
            if used:
                return self.gradients(weights, self.current)
            results = self._fill_gradients(weights, self.current)
            for batch, (losses, by_parameter) in zip(self.current, results, strict=True):
                used.append(by_parameter)
                self.loss += losses.mul_(batch.mask).sum()
            return self.optimizer.gradients.clone()

        result = hook(self.weights.clone(), gradient_at)
        self.optimizer.gradients.copy_(
            self.expand(result, "The result of clients.train's gradient")
        )
        return used or [None] * len(self.current)

    def _fill_gradients(self, weights: Tensor, batches: list[BatchRows]) -> list[StepResult]:
        workspace = self.objective.problem.workspace
        probe = workspace.vectors("probe", len(self.weights), self.objective.start).copy_(weights)
        self.optimizer.gradients.zero_()  # Clients that have finished get a gradient of zero.
        results = (self._gradient(probe, batch, fill=True) for batch in batches)
        return [(losses.clone(), used) for losses, used in results]  # A graph reuses its result.

    def _gradient(self, weights: Tensor, batch: BatchRows, fill: bool) -> StepResult:
        out = self.optimizer.gradients
        if len(batch.rows) < len(out):
            weights, out = weights[batch.clients], out[batch.clients]
        if self.private:
            return self.private.gradient(weights, batch, out)
        return self.objective.gradient(weights, batch, out, fill)

    def _update(
        self, clients: slice, used: ByParameter | None, addition: Tensor | None, only: Tensor | None
    ) -> None:
        gradients = self.optimizer.gradients
        if only is not None:  # The frozen weights must not count in the clipped norm.
            gradients[clients].mul_(only[clients])
        if max_norm := self._config.clip_norm:
            flat = gradients[clients]
            flat *= (max_norm / (flat.norm(dim=1, keepdim=True) + 1e-6)).clamp_(max=1)
        if addition is not None:
            gradients[clients].add_(addition[clients])
        self.optimizer.step(clients, used)
