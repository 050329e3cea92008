"""Local training for a chunk of clients: the handle that an algorithm is given."""

from collections.abc import Callable, Mapping
from functools import cached_property
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from fedrun.config.schema import Settings
from fedrun.contracts.algorithm import Loss, OfWeights
from fedrun.contracts.part import Named
from fedrun.engine import checks
from fedrun.engine.gradients.objective import BatchRows, Gradient, Objective, Pieces
from fedrun.engine.gradients.own_loss import OwnLoss
from fedrun.engine.gradients.perceptron import PerceptronObjective
from fedrun.engine.gradients.workspace import Workspace
from fedrun.engine.local.batches import Batches, Work, steps_per_epoch
from fedrun.engine.local.optimizers import OPTIMIZERS, client_lr
from fedrun.engine.state import cloned
from fedrun.errors import UsageError
from fedrun.support import seeds


class OutOfStep(Exception):
    """The algorithm's function may count its calls, so the clients must train in these parts."""

    def __init__(self, parts: list[Work]) -> None:
        self.parts = parts


class LocalClients:
    """Implements `fedrun.Clients`. Nothing here reads a value back from the device."""

    def __init__(
        self,
        settings: Settings,
        objective: Objective,
        batches: Batches,
        workspace: Workspace,
        *,
        all_sizes: np.ndarray,
        padded: bool,
        may_count_calls: bool,
        first_weights: Tensor,
        state: Named,
        server_state: Named,
    ) -> None:
        self.objective, self.batches = objective, batches
        self._settings, self._workspace, self._padded = settings, workspace, padded
        self._may_count_calls = may_count_calls
        self.ids, self.round = batches.work.ids, batches.work.round
        self.may_stop_early = batches.work.most_steps is not None
        self.start, self.state, self.server_state = objective.start, state, server_state
        self._all_sizes, self.cohort = all_sizes, settings.cohort_of(len(all_sizes))
        config = settings.client
        self.lr, self.epochs = client_lr(config, self.round, settings.rounds), config.epochs
        self._optimizer = OPTIMIZERS[config.optimizer](config, self.lr, objective, workspace)
        self.iterates = self._optimizer.weights
        self._begin(first_weights)
        self.momentum = self._optimizer.momentum

    @property
    def weights(self) -> Tensor:
        return self.iterates.clone()

    @property
    def sizes(self) -> Tensor:
        return self._uploaded(self.batches.sizes[:, None])

    @property
    def shares(self) -> Tensor:
        if self._settings.data.protect is True:
            raise checks.sizes_are_private("clients.shares")
        return self._uploaded(self.batches.work.sizes[:, None] / self._all_sizes.sum())

    @property
    def loss_scale(self) -> Tensor:
        return self._uploaded(self.batches.loss_scale[:, None])

    @property
    def label_counts(self) -> Tensor:
        by_client = self.objective.problem.targets.split(self.batches.work.sizes.tolist())
        inputs = self.objective.network.inputs
        if not inputs.per_position:
            return torch.stack([targets.sum(0) for targets in by_client])
        counts = [own[own >= 0].bincount(minlength=inputs.outputs) for own in by_client]
        return torch.stack(counts).to(inputs.dtype)

    @property
    def steps(self) -> Tensor:
        return self._uploaded(self.batches.steps[:, None])

    def noise(self) -> Tensor:
        self._refuse_in_subspace("Noise")
        return self._uploaded(np.stack([own.normal(size=len(self.start)) for own in self._noise]))

    def restart(self, weights: Tensor) -> None:
        self._begin(self._for_each_client(weights, "The weights given to clients.restart"))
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
        gradient: Callable[[Tensor, OfWeights], Tensor] | None = None,
    ) -> Tensor:
        epochs = self.epochs if epochs is None else epochs
        is_plain = self._has_plain_steps and not (correction or average or loss or gradient)
        if self._may_count_calls and (correction or loss or gradient):
            self._check_in_step(by_batch=loss is not None)
        if is_plain and isinstance(self.objective, PerceptronObjective):
            steps = (step for _ in range(epochs) for step in self.batches.epoch(self._padded))
            self.loss += self.objective.descend(self.iterates, chain.from_iterable(steps), self.lr)
            return self.weights

        own_loss = self._own_loss(loss, references or {}) if loss else None
        before = self.batches.steps.copy()
        total = torch.zeros_like(self.iterates) if average else None
        for _ in range(epochs):
            # An algorithm's own loss may relate a batch's rows, so it must see no padding.
            for batches in self.batches.epoch(self._padded and not own_loss):
                term = correction(self.iterates).expand_as(self.iterates) if correction else None
                if gradient:
                    self._step_by_hook(batches, own_loss, term, gradient)
                else:
                    self._step(batches, own_loss, term)
                if total is not None:
                    for batch in batches:
                        total[batch.part].add_(self.iterates[batch.part])
        return self.weights if total is None else self._mean(total, self.batches.steps - before)

    def _check_in_step(self, by_batch: bool) -> None:
        """A function is called once for each step, and a loss once for each length of batch."""
        work = self.batches.work
        keys = work.sizes if by_batch else steps_per_epoch(self._settings.client, work.sizes)
        if len(parts := work.in_step(keys)) > 1:
            raise OutOfStep(parts)

    @property
    def _has_plain_steps(self) -> bool:
        config = self._settings.client
        extras = config.momentum, config.weight_decay, config.clip_norm
        return config.optimizer == "sgd" and not any(extras)

    def _begin(self, weights: Tensor) -> None:
        self.iterates.copy_(weights)
        self._optimizer.reset()
        self.loss = self.start.new_zeros((), dtype=torch.float64)  # summed over all rows seen

    def _step(
        self, batches: list[BatchRows], own_loss: OwnLoss | None, term: Tensor | None
    ) -> None:
        has_mask = self._optimizer.decay_mask is not None
        is_adjusted = self._settings.client.clip_norm or term is not None or has_mask
        take = self.objective.gradient if is_adjusted else self.objective.loose_gradient
        for batch in batches:
            found = self._gradient(take, self.iterates, batch, own_loss)
            self.loss += found.losses.mul_(batch.real).sum()
            self._descend(batch.part, found.pieces, term)

    def _step_by_hook(
        self,
        batches: list[BatchRows],
        own_loss: OwnLoss | None,
        term: Tensor | None,
        hook: Callable[[Tensor, OfWeights], Tensor],
    ) -> None:
        gradients, buffers = self._optimizer.gradients, self.objective.buffers
        probe = self._workspace.vectors("probe", len(self.ids), self.start)
        first: dict[int, Pieces | None] = {}  # what the first call found, by the batch's number

        def gradient_at(weights: Tensor) -> Tensor:
            probe.copy_(self._for_each_client(weights, "The weights given to gradient_at"))
            gradients.zero_()  # for clients whose steps are over
            unchanged = cloned(buffers) if first else {}
            for number, batch in enumerate(batches):
                found = self._gradient(self.objective.gradient, probe, batch, own_loss)
                if number not in first:
                    first[number] = found.pieces
                    self.loss += found.losses.mul_(batch.real).sum()
            for name, value in unchanged.items():
                buffers[name].copy_(value)
            return gradients.clone()

        chosen = hook(self.weights, gradient_at)
        gradients.copy_(self._for_each_client(chosen, "The result of clients.train's gradient"))
        for number, batch in enumerate(batches):
            self._descend(batch.part, first.get(number), term)

    def _gradient(
        self, take: Callable[..., Gradient], weights: Tensor, batch: BatchRows, loss: OwnLoss | None
    ) -> Gradient:
        out = self._optimizer.gradients
        if len(batch.rows) < len(self.ids):
            weights, out = weights[batch.part], out[batch.part]
        return take(weights, batch, out, loss and loss.for_clients(batch.part))

    def _descend(self, part: slice, pieces: Pieces | None, term: Tensor | None) -> None:
        if most := self._settings.client.clip_norm:
            gradients = self._optimizer.gradients[part]
            gradients *= (most / (gradients.norm(dim=1, keepdim=True) + 1e-6)).clamp_(max=1)
        if term is not None:
            self._optimizer.gradients[part].add_(term[part])
        self._optimizer.step(part, pieces)

    def _mean(self, total: Tensor, steps: np.ndarray) -> Tensor:
        for row in np.flatnonzero(steps == 0):  # a client that had stopped before
            total[row] = self.iterates[row]
        return total.div_(self._uploaded(np.maximum(steps, 1)[:, None]))

    def _own_loss(self, loss: Loss, references: Mapping[str, Tensor]) -> OwnLoss:
        self._refuse_in_subspace("A loss of your own")
        others = {
            name: self._for_each_client(weights, f"references['{name}']")
            for name, weights in references.items()
        }
        return OwnLoss(loss, self.objective.problem.task, self.label_counts, others)

    def _for_each_client(self, weights: Tensor, what: str) -> Tensor:
        if getattr(weights, "shape", None) not in (self.start.shape, self.iterates.shape):
            raise UsageError(f"{what} must have the shape [clients, parameters] or [parameters].")
        return weights.to(self.start.dtype).contiguous().expand_as(self.iterates)

    def _refuse_in_subspace(self, what: str) -> None:
        if self.start is not self.objective.problem.weights:
            raise UsageError(f"{what} leaves a client's subspace. Remove `subspace = True`.")

    @cached_property
    def _noise(self) -> list[np.random.Generator]:
        seed = self._settings.seed
        return [seeds.generator(seed, "noise", self.round, client) for client in self.ids]

    def _uploaded(self, values: np.ndarray) -> Tensor:
        return self.objective.network.inputs.upload(values, self.start.dtype)
