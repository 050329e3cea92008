"""The clients' optimisers. Each equals its namesake in `torch.optim`, for many clients at once."""

import math
from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from fedrun.config.schema import ClientSettings
from fedrun.engine.gradients.objective import Objective, Pieces, Product
from fedrun.engine.gradients.workspace import Workspace
from fedrun.support import private_torch


class Optimizer(ABC):
    """Holds a chunk's weights, gradients and moments, each [clients, parameters]."""

    moments: ClassVar[tuple[str, ...]]

    def __init__(
        self, config: ClientSettings, lr: float, objective: Objective, workspace: Workspace
    ) -> None:
        self._config, self._lr, self._network = config, lr, objective.network
        self._vectors = {
            name: workspace.vectors(name, len(objective.problem.sizes), objective.start)
            for name in ("weights", "gradients", *self.moments)
        }
        self.weights, self.gradients = self._vectors["weights"], self._vectors["gradients"]
        self.momentum = 0.0
        # Where some weights are spared, the decay is done apart from the fused step.
        self.decay_mask = self._network.decays if config.weight_decay else None
        self._fused_decay = config.weight_decay if self.decay_mask is None else 0.0
        self._views: dict[tuple[str, int], list[Tensor]] = {}

    @abstractmethod
    def reset(self) -> None: ...

    @abstractmethod
    def step(self, part: slice, pieces: Pieces | None) -> None:
        """Move these clients by their rows of `gradients`, or a lone client by its pieces.

        As in `torch.optim`, a tensor without a piece sits the step out.
        """

    def _rows(self, name: str, part: slice) -> Tensor:
        whole = self._vectors[name]
        return whole if part.stop - part.start == len(whole) else whole[part]

    def _tensors(self, name: str, client: int) -> list[Tensor]:
        """One client's vector as the module's tensors."""
        if (name, client) not in self._views:
            views = self._network.layout.views(self._vectors[name][client])
            self._views[name, client] = list(views.values())
        return self._views[name, client]

    def _matching(self, name: str, part: slice, pieces: Pieces) -> list[Tensor]:
        tensors = self._tensors(name, part.start)
        return [tensors[place] for place in pieces]


class SGD(Optimizer):
    moments = ("momenta",)

    def reset(self) -> None:
        self.momentum = self._config.momentum
        if self.momentum:
            self._vectors["momenta"].zero_()

    def step(self, part: slice, pieces: Pieces | None) -> None:
        if self.decay_mask is not None:
            decay = self._config.weight_decay
            self.gradients[part].addcmul_(self.weights[part], self.decay_mask, value=decay)
        if pieces is None:
            weights, gradients = [self._rows("weights", part)], [self._rows("gradients", part)]
            momenta = [self._rows("momenta", part)] if self.momentum else []
        else:
            pieces = pieces if self.momentum else self._descend_by_products(part, pieces)
            weights, gradients = self._matching("weights", part, pieces), _computed(pieces)
            momenta = self._matching("momenta", part, pieces) if self.momentum else []
        private_torch.sgd_step(
            weights,
            gradients,
            momenta,
            lr=self._lr,
            momentum=self.momentum,
            decay=self._fused_decay,
        )

    def _descend_by_products(self, part: slice, pieces: Pieces) -> Pieces:
        """A plain step needs no stored gradient. Returns the pieces that are left."""
        weights, kept = self._tensors("weights", part.start), 1 - self._lr * self._fused_decay
        for place, piece in pieces.items():
            if isinstance(piece, Product):
                weights[place].addmm_(piece.left, piece.right, beta=kept, alpha=-self._lr)
        return {place: piece for place, piece in pieces.items() if not isinstance(piece, Product)}


class AdamW(Optimizer):
    moments = ("means", "squares")

    def reset(self) -> None:
        for name in self.moments:
            self._vectors[name].zero_()
        # Clients differ in their steps, and a tensor may sit some out.
        self._steps = np.zeros((len(self.weights), len(self._network.layout)), np.float32)

    def step(self, part: slice, pieces: Pieces | None) -> None:
        if pieces is None:
            self._steps[part] += 1
            steps = self._steps[part].max(1)
            weights, gradients, means, squares = (list(own[part]) for own in self._vectors.values())
        else:
            self._steps[part.start, list(pieces)] += 1
            steps, gradients = self._steps[part.start, list(pieces)], _computed(pieces)
            weights, means, squares = (
                self._matching(name, part, pieces) for name in ("weights", *self.moments)
            )
        if self.decay_mask is not None:
            self._decay(weights, pieces, self.decay_mask)
        counts = list(self._network.inputs.upload(steps, torch.float32))
        private_torch.adamw_step(
            weights, gradients, means, squares, steps=counts, lr=self._lr, decay=self._fused_decay
        )

    def _decay(self, weights: list[Tensor], pieces: Pieces | None, mask: Tensor) -> None:
        by_place = list(self._network.layout.views(mask).values())
        masks = [mask] * len(weights) if pieces is None else [by_place[place] for place in pieces]
        for own, own_mask in zip(weights, masks, strict=True):
            own.addcmul_(own, own_mask, value=-self._lr * self._config.weight_decay)


OPTIMIZERS: dict[str, type[Optimizer]] = {"sgd": SGD, "adamw": AdamW}


def _computed(pieces: Pieces) -> list[Tensor]:
    return [own.computed() if isinstance(own, Product) else own for own in pieces.values()]


def client_lr(config: ClientSettings, round: int, rounds: int) -> float:
    if config.schedule == "exponential":
        return config.lr * config.lr_decay ** (round - 1)
    if config.schedule == "cosine":
        return config.lr * (1 + math.cos(math.pi * (round - 1) / max(rounds, 1))) / 2
    return config.lr
