"""Parts of a user's that the engine must not take for simpler ones."""

import itertools
import signal
import weakref

import torch
from torch import nn

import fedrun
from fedrun.algorithms.fedpa import FedPA
from fedrun.tasks import Multiclass


class Counting(fedrun.Algorithm):
    """Its function changes after more calls than the trial of batching makes."""

    def __init__(self, hook):
        self.hook = hook

    def client_update(self, clients):
        calls = itertools.count()

        def factor():
            return 1.0 if next(calls) < 15 else 0.1

        functions = {
            "gradient": lambda w, gradient_at: factor() * gradient_at(w),
            "correction": lambda w: factor() * w,
            "loss": lambda batch: factor() * batch.loss(),
        }
        return {"delta": clients.start - clients.train(**{self.hook: functions[self.hook]})}


class Cox(fedrun.Task):
    kind = "regression"

    def loss(self, outputs, targets):
        is_at_risk = targets <= targets.T
        return (outputs.T.exp() * is_at_risk).sum(1).log() - outputs[:, 0]


class BatchMean(Multiclass):
    def loss(self, outputs, targets):
        return super().loss(outputs, targets).mean().expand(len(outputs))


class Fading(fedrun.Stage):
    def __init__(self, settings):
        self.length = settings.rounds + len(settings.algo.name)

    def send(self, update, client):
        return update | {"delta": update["delta"] * (1 - client.round / self.length)}


class Declared(fedrun.Stage):
    def __init__(self, settings):
        self.lr = settings.client.lr

    def depends_on(self):
        return ()

    def send(self, update, client):
        return update | {"delta": update["delta"] * self.lr}


class Reading(fedrun.Algorithm):
    server_state = ("c",)

    def __init__(self, how):
        self.how = how

    def client_update(self, clients):
        state = clients.server_state
        read = {"stars": lambda: {**state}, "copy": state.copy, "union": lambda: state | {}}
        delta = clients.start - clients.train() + read[self.how]()["c"]
        return {"delta": delta, "two": delta[:, :2]}

    def server_gradient(self, mean, server):
        server.log["types/float32"] = mean["two"].dtype == torch.float32
        return mean["delta"]


class MyFedPA(FedPA):
    pass


class Dividing(nn.Linear):
    def __init__(self, outputs):
        super().__init__(64, outputs)

    def forward(self, x):
        return super().forward(x / 255)


class LookingUp(nn.Module):
    """One column is a number and an id at once."""

    def __init__(self, outputs):
        super().__init__()
        self.wide, self.table = nn.Linear(64, outputs), nn.Embedding(256, outputs)

    def forward(self, x):
        return self.wide(x) + self.table(x[:, 20].long())


class Skipping(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.change = nn.Linear(64, outputs)

    def forward(self, x):
        return self.change(x) + x[:, 20:30] / 255


def trained_before(outputs):
    """It gives its three inputs' sum, or each class its input."""
    model = nn.Linear(3, outputs)
    with torch.no_grad():
        model.weight.copy_(torch.ones(1, 3) if outputs == 1 else torch.eye(3))
        model.bias.zero_()
    return model


class SignalledInAFinalizer(fedrun.Algorithm):
    def server_gradient(self, mean, server):
        if server.round == 3:
            weakref.finalize(set(), signal.raise_signal, signal.SIGTERM)
        return mean["delta"]


def ending_in(outputs, step=None):
    last = {"softmax": nn.Softmax(1), "sigmoid": nn.Sigmoid(), None: nn.Identity()}[step]
    return nn.Sequential(nn.Flatten(), nn.Linear(64, outputs), last)
