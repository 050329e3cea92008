"""The gradient of `model=mlp` in closed form. Its steps are too small to repay autograd.

Under plain SGD the first layer, which holds most weights, need not move at every step. For a block
of batches X, take Z = XWᵀ + b once. A step's rows then are Z − η(XXᵀ + 1)D, where D holds the
block's earlier errors at that layer, and W ← W − ηDᵀX follows at the block's end.
"""

from collections.abc import Iterable
from itertools import groupby

import torch
from torch import Tensor

from fedrun.engine.gradients.module import ModuleObjective
from fedrun.engine.gradients.objective import BatchRows, Gradient
from fedrun.engine.gradients.own_loss import OwnLoss
from fedrun.support.private_torch import through_relu

_BLOCK_ROWS = 100  # XXᵀ grows with their square.

Layer = tuple[Tensor, Tensor]  # weights [clients, outputs, inputs], biases [clients, 1, outputs]


class PerceptronObjective(ModuleObjective):
    def gradient(
        self, weights: Tensor, batch: BatchRows, out: Tensor, own_loss: OwnLoss | None = None
    ) -> Gradient:
        if own_loss:
            return super().gradient(weights, batch, out, own_loss)
        x, targets = self._inputs(batch).flatten(2), batch.of(self.problem.targets)
        first, *later = self._layers(weights)
        hidden, outputs = _forward_from(_applied(first, x), later)
        errors = _backward(self._errors(outputs, targets, batch.scale), later, hidden)
        for (weight, bias), inputs, own in zip(
            self._layers(out), [x, *hidden], errors, strict=True
        ):
            torch.bmm(own.mT, inputs, out=weight)
            torch.sum(own, 1, keepdim=True, out=bias)
        return Gradient(self._losses(outputs, targets))

    loose_gradient = gradient

    def descend(self, weights: Tensor, batches: Iterable[BatchRows], lr: float) -> Tensor:
        """Take plain steps in place. Returns the loss, summed over all rows."""
        loss = weights.new_zeros((), dtype=torch.float64)
        for (part, rows), alike in groupby(batches, lambda own: (own.part, own.rows.shape[1])):
            steps, size = list(alike), max(1, _BLOCK_ROWS // rows)
            homes = self._layers(weights[part])
            # Only on contiguous tensors does BLAS take all the clients in one call.
            layers = [(weight.contiguous(), bias.contiguous()) for weight, bias in homes]
            for first in range(0, len(steps), size):
                loss += self._descend_block(layers, steps[first : first + size], lr)
            for home, layer in zip(homes, layers, strict=True):
                home[0].copy_(layer[0])
                home[1].copy_(layer[1])
        return loss

    def _descend_block(self, layers: list[Layer], steps: list[BatchRows], lr: float) -> Tensor:
        first, *later = layers
        block, rows = BatchRows.joined(steps), steps[0].rows.shape[1]
        x, targets = self._inputs(block).flatten(2), block.of(self.problem.targets)
        stale = _applied(first, x)
        overlaps = x[:, rows:].bmm(x[:, :-rows].mT).add_(1)
        delayed, all_outputs = torch.empty_like(stale), []
        for done, step in zip(range(0, x.shape[1], rows), steps, strict=True):
            now = slice(done, done + rows)
            entering = stale[:, now]
            if done:
                overlap = overlaps[:, done - rows : done, :done]
                entering = entering.baddbmm(overlap, delayed[:, :done], alpha=-lr)
            hidden, outputs = _forward_from(entering, later)
            errors = _backward(self._errors(outputs, targets[:, now], step.scale), later, hidden)
            for layer, inputs, own in zip(later, hidden, errors[1:], strict=True):
                _move(layer, inputs, own, lr)
            delayed[:, now] = errors[0]
            all_outputs.append(outputs)
        _move(first, x, delayed, lr)
        return self._losses(torch.cat(all_outputs, 1), targets).mul_(block.real).sum()

    def _layers(self, flat: Tensor) -> list[Layer]:
        tensors = list(self.network.layout.views(flat).values())
        return [(w, b[:, None]) for w, b in zip(tensors[::2], tensors[1::2], strict=True)]


def _applied(layer: Layer, x: Tensor) -> Tensor:
    weight, bias = layer
    return bias.baddbmm(x, weight.mT)


def _forward_from(outputs: Tensor, layers: list[Layer]) -> tuple[list[Tensor], Tensor]:
    """From the first layer's outputs: each later layer's inputs, and the model's outputs."""
    hidden = []
    for layer in layers:
        hidden.append(outputs.relu())
        outputs = _applied(layer, hidden[-1])
    return hidden, outputs


def _backward(last: Tensor, layers: list[Layer], hidden: list[Tensor]) -> list[Tensor]:
    """The errors at every layer's outputs, from those at the last one's."""
    errors = [last]
    for (weight, _), inputs in zip(reversed(layers), reversed(hidden), strict=True):
        errors.insert(0, through_relu(errors[0].bmm(weight), inputs))
    return errors


def _move(layer: Layer, inputs: Tensor, errors: Tensor, lr: float) -> None:
    weight, bias = layer
    weight.baddbmm_(errors.mT, inputs, alpha=-lr)
    bias.sub_(errors.sum(1, keepdim=True), alpha=lr)
