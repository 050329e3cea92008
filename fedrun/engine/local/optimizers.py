"""The clients' optimisers. They match those of `torch.optim`, but update many clients at once."""

import math
from abc import ABC, abstractmethod
from typing import ClassVar, cast

import numpy as np
import torch
from torch import Tensor

from fedrun.config.schema import ClientSettings
from fedrun.engine.gradients.objective import ByParameter, Objective, Product
from fedrun.support import private_torch


class Optimizer(ABC):
    """Holds the weights, gradients and moments of a chunk's clients, each [clients, parameters]."""

    moments: ClassVar[tuple[str, ...]]

    def __init__(self, config: ClientSettings, lr: float, objective: Objective) -> None:
        self._config, self._lr, self._network = config, lr, objective.network
        problem = objective.problem
        self._vectors = {
            name: problem.workspace.vectors(name, len(problem.sizes), objective.start)
            for name in ("weights", "gradients", *self.moments)
        }
        self.weights, self.gradients = self._vectors["weights"], self._vectors["gradients"]
        self.momentum = config.momentum if config.optimizer == "sgd" else 0.0
        # If some weights must not decay, the decay is applied outside the fused step.
        self.decay_mask = self._network.decay_mask if config.weight_decay else None
        self._step_decay = config.weight_decay if self.decay_mask is None else 0.0
        self._views: dict[tuple[str, int], list[Tensor]] = {}

    @abstractmethod
    def reset(self) -> None: ...

    @abstractmethod
    def step(self, clients: slice, by_parameter: ByParameter | None) -> None:
        """Update these clients from `self.gradients`, or a single client from `by_parameter`.

        As in `torch.optim`, a parameter that has no gradient in `by_parameter` is skipped.
        """

    def _tensors(self, name: str, client: int) -> list[Tensor]:
        if (name, client) not in self._views:
            views = self._network.layout.views(self._vectors[name][client])
            self._views[name, client] = list(views.values())
        return self._views[name, client]

    def _select(self, name: str, clients: slice, by_parameter: ByParameter | None) -> list[Tensor]:
        """Return the clients' rows of tensor `name`, or a view per key of `by_parameter`."""
        if by_parameter is None:
            vectors = self._vectors[name]
            return [vectors if clients.stop - clients.start == len(vectors) else vectors[clients]]
        tensors = self._tensors(name, clients.start)
        return [tensors[index] for index in by_parameter]


class SGD(Optimizer):
    moments = ("momenta",)

    @property
    def velocity(self) -> Tensor:
        return self._vectors["momenta"]

    def reset(self) -> None:
        if self._config.momentum:
            self._vectors["momenta"].zero_()

    def step(self, clients: slice, by_parameter: ByParameter | None) -> None:
        if self.decay_mask is not None:
            decay = self._config.weight_decay
            self.gradients[clients].addcmul_(self.weights[clients], self.decay_mask, value=decay)
        if by_parameter is None:
            gradients = self._select("gradients", clients, None)
        else:
            if not self.momentum:
                by_parameter = self._apply_products(clients.start, by_parameter)
            gradients = _as_tensors(by_parameter)
        weights = self._select("weights", clients, by_parameter)
        momenta = self._select("momenta", clients, by_parameter) if self.momentum else []
        private_torch.sgd_step(
            weights,
            gradients,
            momenta,
            lr=self._lr,
            momentum=self.momentum,
            decay=self._step_decay,
            nesterov=self._config.nesterov and self.momentum > 0,
        )

    def _apply_products(self, client: int, by_parameter: ByParameter) -> ByParameter:
        """Step on each `Product` without storing the full gradient. Return the other gradients."""
        weights = self._tensors("weights", client)
        shrink = 1 - self._lr * self._step_decay
        for index, grad in by_parameter.items():
            if isinstance(grad, Product):
                weights[index].addmm_(grad.left, grad.right, beta=shrink, alpha=-self._lr)
        return {i: grad for i, grad in by_parameter.items() if not isinstance(grad, Product)}


class AdamW(Optimizer):
    moments = ("means", "squares")

    def reset(self) -> None:
        for name in self.moments:
            self._vectors[name].zero_()
        # Steps are counted by client and by parameter, because both may skip some.
        self._steps = np.zeros((len(self.weights), len(self._network.layout)), np.float32)

    def step(self, clients: slice, by_parameter: ByParameter | None) -> None:
        if by_parameter is None:
            self._steps[clients] += 1
            steps = self._steps[clients].max(1)
            weights, gradients, means, squares = (list(v[clients]) for v in self._vectors.values())
        else:
            self._steps[clients.start, list(by_parameter)] += 1
            steps = self._steps[clients.start, list(by_parameter)]
            gradients = _as_tensors(by_parameter)
            weights = self._select("weights", clients, by_parameter)
            means = self._select("means", clients, by_parameter)
            squares = self._select("squares", clients, by_parameter)
        if self.decay_mask is not None:
            masks = [self.decay_mask] * len(weights)
            if by_parameter is not None:
                views = list(self._network.layout.views(self.decay_mask).values())
                masks = [views[index] for index in by_parameter]
            for weight, mask in zip(weights, masks, strict=True):
                weight.addcmul_(weight, mask, value=-self._lr * self._config.weight_decay)
        counts = list(self._network.inputs.upload(steps, torch.float32))
        private_torch.adamw_step(
            weights, gradients, means, squares, steps=counts, lr=self._lr, decay=self._step_decay
        )


OPTIMIZERS: dict[str, type[Optimizer]] = {"sgd": SGD, "adamw": AdamW}


def _as_tensors(by_parameter: ByParameter) -> list[Tensor]:
    return [grad.compute() if isinstance(grad, Product) else grad for grad in by_parameter.values()]


def client_lr(config: ClientSettings, round: int, rounds: int) -> float:
    lr, decay = config.lr, cast(float, config.lr_decay)
    if config.schedule == "exponential":
        lr *= decay ** (round - 1)
    elif config.schedule == "step":
        lr *= decay ** sum(round > milestone for milestone in config.milestones or ())
    elif config.schedule == "cosine":
        lr = lr * (1 + math.cos(math.pi * (round - 1) / max(rounds, 1))) / 2
    return lr * min(1, round / config.warmup_rounds) if config.warmup_rounds else lr
