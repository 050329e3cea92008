"""Compute a perceptron's gradient in closed form, because autograd is slow on such small steps.

A layer's "errors" are the gradient of the loss with respect to that layer's outputs.
"""

import torch
from torch import Tensor

from fedrun.engine.gradients.module import ModuleObjective
from fedrun.engine.gradients.objective import BatchRows, StepResult
from fedrun.support.private_torch import relu_backward

# The weights, [clients, outputs, inputs], and the biases, [clients, 1, outputs], if there are any.
Layer = tuple[Tensor, Tensor | None]


class PerceptronObjective(ModuleObjective):
    """Backpropagates through dense layers and ReLUs by hand. Only a custom loss needs autograd."""

    weighs_examples = True

    def gradient(self, weights: Tensor, batch: BatchRows, out: Tensor, fill: bool) -> StepResult:
        if batch.custom_loss:
            return super().gradient(weights, batch, out, fill=True)
        x, targets = self.load(batch)
        layers = self._layers(weights)
        all_inputs = [x.reshape(*x.shape[:2], -1)]
        for layer in layers[:-1]:
            all_inputs.append(_linear(layer, all_inputs[-1]).relu_())
        outputs = _linear(layers[-1], all_inputs[-1])

        all_errors = [self._errors(outputs, targets, batch.scale)]
        for (weight, _), inputs in zip(layers[:0:-1], all_inputs[:0:-1], strict=True):
            all_errors.insert(0, relu_backward(all_errors[0].bmm(weight), inputs))
        if batch.weigh:
            factors = batch.weigh(_example_norms(layers, all_inputs, all_errors))
            all_errors = [errors * factors[..., None] for errors in all_errors]
        gradients = self._layers(out)
        for (weight, bias), inputs, errors in zip(gradients, all_inputs, all_errors, strict=True):
            torch.bmm(errors.mT, inputs, out=weight)
            if bias is not None:
                torch.sum(errors, 1, keepdim=True, out=bias)
        return self._losses(outputs, targets), None

    def _layers(self, flat: Tensor) -> list[Layer]:
        views = self.network.layout.views(flat)
        return [
            (views[layer.weight], views[layer.bias][:, None] if layer.bias else None)
            for layer in self.problem.chain.weighted
        ]


def _linear(layer: Layer, x: Tensor) -> Tensor:
    weight, bias = layer
    return x.bmm(weight.mT) if bias is None else bias.baddbmm(x, weight.mT)


def _example_norms(
    layers: list[Layer], all_inputs: list[Tensor], all_errors: list[Tensor]
) -> Tensor:
    """Return the norm of each row's gradient. In a layer, that is (input, 1) times the errors."""
    squares = [
        (inputs.square().sum(2) + (bias is not None)) * errors.square().sum(2)
        for (_, bias), inputs, errors in zip(layers, all_inputs, all_errors, strict=True)
    ]
    return torch.stack(squares).sum(0).sqrt_()
