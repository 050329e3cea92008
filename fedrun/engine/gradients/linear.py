"""Compute the gradient of the linear model with batched matrix products."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fedrun.contracts.batch import Forward
from fedrun.engine.gradients.objective import BatchRows, Objective, Problem, StepResult


def is_one_matrix(problem: Problem) -> bool:
    """Return whether a linear model's flat weights are [features, outputs], and then the bias."""
    weight = problem.network.layout.views(problem.weights)[problem.chain.weighted[0].weight]
    comes_first = bool(weight.storage_offset() == problem.weights.storage_offset())
    return comes_first and weight.T.is_contiguous()


class LinearObjective(Objective):
    """Treats the flat weights as a [features, outputs] matrix, with the bias as its last row."""

    weighs_examples = True

    def gradient(self, weights: Tensor, batch: BatchRows, out: Tensor, fill: bool) -> StepResult:
        inputs, targets = self.load(batch)
        shape = len(inputs), -1, self.network.inputs.outputs
        features = inputs.reshape(*inputs.shape[:2], -1)
        has_bias = weights.view(shape).shape[1] > features.shape[2]
        x = F.pad(features, (0, 1), value=1) if has_bias else features
        outputs = x.bmm(weights.view(shape))
        losses = self._losses(outputs, targets)

        if batch.custom_loss is None:
            errors = self._errors(outputs, targets, batch.scale)
        else:
            references = {
                name: Forward(x.bmm(reference.reshape(shape)), features)
                for name, reference in batch.custom_loss.references.items()
            }
            with torch.enable_grad():
                forward = Forward(outputs.requires_grad_().clone(), features)
                training_losses = batch.custom_loss.row_losses(inputs, targets, forward, references)
                [errors] = torch.autograd.grad(training_losses, outputs, batch.scale)
        if batch.weigh:  # A row's gradient is the outer product of its input and its errors.
            errors *= batch.weigh(x.norm(dim=2) * errors.norm(dim=2))[..., None]
        torch.bmm(x.mT, errors, out=out.view(shape))
        return losses, None
