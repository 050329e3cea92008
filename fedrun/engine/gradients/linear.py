"""The gradient of the linear model, as batched matrix products."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fedrun.contracts.algorithm import Forward
from fedrun.engine.gradients.objective import BatchRows, DenseObjective, Gradient
from fedrun.engine.gradients.own_loss import OwnLoss


class LinearObjective(DenseObjective):
    """The flat weights are a [features, outputs] matrix, with the bias as one more feature."""

    def gradient(
        self, weights: Tensor, batch: BatchRows, out: Tensor, own_loss: OwnLoss | None = None
    ) -> Gradient:
        inputs, targets = self._inputs(batch), batch.of(self.problem.targets)
        shape = len(inputs), -1, self.network.inputs.outputs
        x = features = inputs.flatten(2)
        if weights.view(shape).shape[1] > x.shape[2]:
            x = F.pad(x, (0, 1), value=1)
        outputs = x.bmm(weights.view(shape))
        losses = self._losses(outputs, targets)

        if own_loss is None:
            errors = self._errors(outputs, targets, batch.scale)
        else:
            references = {
                name: Forward(x.bmm(other.reshape(shape)), features)
                for name, other in own_loss.references.items()
            }
            with torch.enable_grad():
                forward = Forward(outputs.requires_grad_().clone(), features)
                own = own_loss.of_rows(inputs, targets, forward, references)
                [errors] = torch.autograd.grad(own, outputs, batch.scale)
        torch.bmm(x.mT, errors, out=out.view(shape))
        return Gradient(losses)
