"""Users' parts that are odd in where their tensors lie, or in how much memory they take."""

import torch

import fedrun
from fedrun.tasks import Multiclass, Regression


class HostVector(fedrun.Algorithm):
    def server_gradient(self, mean, server):
        return mean["delta"] * torch.linspace(0, 1, len(server.start))


class ThroughNumpy(fedrun.Stage):
    def send(self, update, client):
        return update | {"delta": update["delta"] / abs(update["delta"].numpy()).max()}


class HostWeights(Multiclass):
    def loss(self, outputs, targets):
        weights = torch.linspace(1, 2, outputs.shape[1]).to(outputs)
        return super().loss(outputs, targets) * (targets @ weights)


class Masked(Multiclass):
    def loss(self, outputs, targets):
        return -outputs.log_softmax(1)[targets > 0]


class Branching(Multiclass):
    def loss(self, outputs, targets):
        losses = super().loss(outputs, targets)
        return torch.stack([loss if loss < 1.1 else 2 * loss for loss in losses])


class Expanded(Regression):
    """Every row has the batch's mean output as its loss, so each has a gradient of 1."""

    def loss(self, outputs, targets):
        return outputs.mean().expand(len(outputs))

    def gradient(self, outputs, targets):
        return outputs.new_ones(()).expand_as(outputs)


class ShortOfMemory(fedrun.Algorithm):
    """Runs out of memory in every rank but the first."""

    def client_update(self, clients):
        if torch.distributed.is_initialized() and torch.distributed.get_rank():
            torch.empty(2**60, dtype=torch.uint8)
        return super().client_update(clients)
