"""Measure the Gauss-Newton matrix of each client's mean loss. `fedrun.Clients` defines the forms.

With RᵀR the Hessian of a row's loss in its outputs, and J their Jacobian, the matrix is the mean of
(RJ)ᵀ(RJ). So each row of R is backpropagated as if it were the gradient of a loss.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fedrun.engine.local.measuring import Measurer, ReadBatch
from fedrun.engine.network.derivatives import hessian_roots, plain_kernels
from fedrun.engine.network.layer_calls import LayerCall, LayerRecorder
from fedrun.errors import UsageError
from fedrun.support import trees

_MAX_OUTPUTS = 1000
_BATCH_VALUES = 2**24  # of a batch's Hessians, or of its Jacobians


def full(measurer: Measurer, weights: Tensor) -> Tensor:
    def sums(batch: ReadBatch) -> Tensor:
        _, roots, _ = _run_model(measurer, batch)
        jacobians = measurer.jacobians(weights[batch.wanted.position], batch.wanted, roots.shape[1])
        products = (roots.double() @ jacobians.double()).flatten(0, 1)
        return products.T @ products

    return _mean_over_rows(measurer, weights, sums, values_per_output=weights.shape[1])


def diagonals(measurer: Measurer, weights: Tensor) -> dict[str, Tensor]:
    def sums(batch: ReadBatch) -> dict[str, Tensor]:
        logits, roots, calls = _run_model(measurer, batch)
        squares: list[Any] = [0] * len(calls)
        for number, gradient in _backpropagate(logits, roots, calls):
            # With one position, an example's gradient is gaᵀ, so a can wait until the end.
            inputs = calls[number].inputs
            is_dense = inputs.shape[1] == 1
            squares[number] += gradient**2 if is_dense else (gradient.mT @ inputs).square().sum(0)
        by_layer: dict[str, Tensor] = {}
        for call, total in zip(calls, squares, strict=True):
            if call.inputs.shape[1] == 1:
                total = total[:, 0].T @ call.inputs[:, 0].square()
            by_layer[call.name] = by_layer.get(call.name, 0) + total  # A layer may run twice.
        return by_layer

    return _mean_over_rows(measurer, weights, sums)


def kronecker_factors(measurer: Measurer, weights: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
    def sums(batch: ReadBatch) -> dict[str, tuple[Tensor, Tensor]]:
        logits, roots, calls = _run_model(measurer, batch)
        outputs: dict[str, Any] = {call.name: 0 for call in calls}
        for number, gradient in _backpropagate(logits, roots, calls):
            outputs[calls[number].name] += gradient.flatten(0, 1).T @ gradient.flatten(0, 1)
        factors = {}
        for name, b in outputs.items():  # A layer may run twice.
            a = torch.cat([call.inputs.flatten(0, 1) for call in calls if call.name == name])
            factors[name] = a.T @ a * (len(logits) / len(a)), b
        return factors

    return _mean_over_rows(measurer, weights, sums)


def _mean_over_rows(
    measurer: Measurer,
    weights: Tensor,
    sums: Callable[[ReadBatch], Any],
    values_per_output: int = 0,
) -> Any:
    network = measurer.objective.network
    outputs = network.output_format.values_per_row
    if outputs > _MAX_OUTPUTS or not network.output_format.has_logits:
        raise UsageError(
            f"The curvature takes a backward pass for each of a row's outputs, which must be one "
            f"tensor of at most {_MAX_OUTPUTS:,} values. Choose another algorithm for this model."
        )
    most_rows = max(1, _BATCH_VALUES // (outputs * max(outputs, values_per_output)))
    with torch.enable_grad(), plain_kernels(network.module):
        totals = measurer.sum_over_batches(weights, sums, most_rows)
    sizes = network.inputs.upload(measurer.reader.work.sizes, weights.dtype)[:, None, None]
    return trees.map_tensors(lambda total: total / sizes, totals)


def _run_model(measurer: Measurer, batch: ReadBatch) -> tuple[Tensor, Tensor, list[LayerCall]]:
    """Return the batch's logits, each row's R, and the calls of the model's layers."""
    with LayerRecorder(measurer.objective.network.module) as recorder:
        logits, loss = measurer.logits_and_loss(batch)
    return logits, hessian_roots(loss, logits), recorder.calls


def _backpropagate(
    logits: Tensor, roots: Tensor, calls: list[LayerCall]
) -> Iterator[tuple[int, Tensor]]:
    """For each row of R, yield each call's number and the gradient at that call's outputs."""
    layer_outputs = [call.outputs for call in calls]
    for root in roots.unbind(1) if calls else ():
        gradients = torch.autograd.grad(
            logits,
            layer_outputs,
            root.view(logits.shape),
            retain_graph=True,
            materialize_grads=True,
        )
        for number, (call, gradient) in enumerate(zip(calls, gradients, strict=True)):
            yield number, call.by_position(gradient)
