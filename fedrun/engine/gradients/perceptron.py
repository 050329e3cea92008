"""Compute a `Perceptron`'s gradient in closed form, because autograd is slow on such small steps.

A layer's "errors" are the gradient of the loss with respect to that layer's outputs.

Under plain SGD, the updates of the first layer, which holds most weights, can be collected and
applied later with the same result. For a block of batches X, compute Z = XWᵀ + b once. The layer's
outputs in a step are then that step's rows of Z − η(XXᵀ + 1)D, where D holds the layer's errors
from the block's earlier steps. The update W ← W − ηDᵀX follows at the end of the block.
"""

from collections.abc import Iterable
from itertools import groupby

import torch
from torch import Tensor

from fedrun.engine.gradients.module import ModuleObjective
from fedrun.engine.gradients.objective import BatchRows, StepResult
from fedrun.support.private_torch import relu_backward

_BLOCK_ROWS = 100  # Blocks are kept small, because XXᵀ grows with the square of their rows.

Layer = tuple[Tensor, Tensor]  # weights [clients, outputs, inputs], biases [clients, 1, outputs]


class PerceptronObjective(ModuleObjective):
    """Backpropagates through the perceptron by hand. Only a custom loss needs autograd."""

    weighs_examples = True

    def gradient(self, weights: Tensor, batch: BatchRows, out: Tensor, fill: bool) -> StepResult:
        if batch.custom_loss:
            return super().gradient(weights, batch, out, fill=True)
        x, targets = self._load(batch)
        x = x.flatten(2)
        first, *later = self._layers(weights)
        hidden, outputs = _forward_from(_linear(first, x), later)
        all_errors = _backward(self._errors(outputs, targets, batch.scale), later, hidden)
        if batch.weigh:
            factors = batch.weigh(_example_norms([x, *hidden], all_errors))
            all_errors = [errors * factors[..., None] for errors in all_errors]
        gradients = self._layers(out)
        for (weight, bias), inputs, errors in zip(gradients, [x, *hidden], all_errors, strict=True):
            torch.bmm(errors.mT, inputs, out=weight)
            torch.sum(errors, 1, keepdim=True, out=bias)
        return self._losses(outputs, targets), None

    def run_sgd(self, weights: Tensor, batches: Iterable[BatchRows], lr: float) -> Tensor:
        """Take a plain SGD step in place for each batch. Return the loss, summed over all rows."""
        loss = weights.new_zeros((), dtype=torch.float64)
        groups = groupby(batches, lambda batch: (batch.clients, batch.rows.shape[1]))
        for (clients, batch_size), group in groups:
            steps = list(group)
            block_steps = max(1, _BLOCK_ROWS // batch_size)
            views = self._layers(weights[clients])
            # BLAS handles all clients in one call only if the tensors are contiguous.
            layers = [(weight.contiguous(), bias.contiguous()) for weight, bias in views]
            for start in range(0, len(steps), block_steps):
                loss += self._run_block(layers, steps[start : start + block_steps], lr)
            for (weight_view, bias_view), (weight, bias) in zip(views, layers, strict=True):
                weight_view.copy_(weight)
                bias_view.copy_(bias)
        return loss

    def _run_block(self, layers: list[Layer], steps: list[BatchRows], lr: float) -> Tensor:
        first, *later = layers
        block = BatchRows.concatenate(steps)
        batch_size = steps[0].rows.shape[1]
        x, targets = self._load(block)
        x = x.flatten(2)
        initial_z = _linear(first, x)
        gram = x[:, batch_size:].bmm(x[:, :-batch_size].mT).add_(1)  # the needed part of XXᵀ + 1
        first_errors = torch.empty_like(initial_z)  # D
        all_outputs = []
        for start, step in zip(range(0, x.shape[1], batch_size), steps, strict=True):
            rows = slice(start, start + batch_size)
            z = initial_z[:, rows]
            if start:
                step_gram = gram[:, start - batch_size : start, :start]
                z = z.baddbmm(step_gram, first_errors[:, :start], alpha=-lr)
            hidden, outputs = _forward_from(z, later)
            errors = _backward(self._errors(outputs, targets[:, rows], step.scale), later, hidden)
            for layer, inputs, layer_errors in zip(later, hidden, errors[1:], strict=True):
                _update(layer, inputs, layer_errors, lr)
            first_errors[:, rows] = errors[0]
            all_outputs.append(outputs)
        _update(first, x, first_errors, lr)
        return self._losses(torch.cat(all_outputs, 1), targets).mul_(block.mask).sum()

    def _layers(self, flat: Tensor) -> list[Layer]:
        tensors = list(self.network.layout.views(flat).values())
        return [(w, b[:, None]) for w, b in zip(tensors[::2], tensors[1::2], strict=True)]


def _linear(layer: Layer, x: Tensor) -> Tensor:
    weight, bias = layer
    return bias.baddbmm(x, weight.mT)


def _forward_from(outputs: Tensor, layers: list[Layer]) -> tuple[list[Tensor], Tensor]:
    """Run `layers` on the first layer's outputs. Return each layer's inputs, and the result."""
    hidden = []
    for layer in layers:
        hidden.append(outputs.relu())
        outputs = _linear(layer, hidden[-1])
    return hidden, outputs


def _backward(last_errors: Tensor, layers: list[Layer], hidden: list[Tensor]) -> list[Tensor]:
    errors = [last_errors]
    for (weight, _), inputs in zip(reversed(layers), reversed(hidden), strict=True):
        errors.insert(0, relu_backward(errors[0].bmm(weight), inputs))
    return errors


def _example_norms(all_inputs: list[Tensor], all_errors: list[Tensor]) -> Tensor:
    """Return the norm of each row's gradient. In a layer, that is (input, 1) times the errors."""
    pairs = zip(all_inputs, all_errors, strict=True)
    squares = [(inputs.square().sum(2) + 1) * errors.square().sum(2) for inputs, errors in pairs]
    return torch.stack(squares).sum(0).sqrt_()


def _update(layer: Layer, inputs: Tensor, errors: Tensor, lr: float) -> None:
    weight, bias = layer
    weight.baddbmm_(errors.mT, inputs, alpha=-lr)
    bias.sub_(errors.sum(1, keepdim=True), alpha=lr)
