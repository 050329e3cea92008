"""Users' code with the oddities that the tests need."""

import math
import os
import signal

import numpy as np
import torch
import torch.nn.functional as F
from scipy import sparse
from torch import nn
from torch.utils.checkpoint import checkpoint

import fedrun
from fedrun.algorithms.fedavg import FedAvg
from fedrun.algorithms.fedpa import FedPA
from fedrun.models.small import Logit

seen = []


class Base(nn.Module):
    def __init__(self, input_shape, outputs):
        super().__init__()
        self.head = nn.Linear(math.prod(input_shape), outputs)

    def forward(self, x):
        return self.head(self.before(x).flatten(1))

    def before(self, x):
        return x


class Recording(Base):
    def before(self, x):
        seen.append((self.training, x.clone()))
        return x


class FunctionalDropout(Base):
    def before(self, x):
        return F.dropout(x, 0.3, self.training)


class Branching(Base):
    def before(self, x):
        return x if x.sum() > 0 else -x


class MixesRows(Base):
    def before(self, x):
        return x - x.mean(0)


class InPlace(Base):
    def before(self, x):
        return x.mul_(2)


class Fixed(Base):
    """Its input is its output."""

    def forward(self, x):
        return x + 0 * self.head(x)


class Normed(Base):
    def __init__(self, input_shape, outputs):
        super().__init__(input_shape, outputs)
        self.norm = nn.BatchNorm1d(input_shape[0], momentum=1.0)

    def before(self, x):
        return self.norm(x)


class Odd(nn.Module):
    def __init__(self, input_shape, outputs):
        super().__init__()
        self.frozen = nn.Linear(input_shape[0], 4).requires_grad_(False)
        self.first, self.second, self.unused = (nn.Linear(4, 4) for _ in range(3))
        self.second.weight = self.first.weight
        self.head = nn.Linear(4, outputs)
        self.register_buffer("steps", torch.tensor(0))
        self.register_buffer("mask", torch.tensor([0.1, -torch.inf]))

    def forward(self, x):
        if self.training:
            self.steps = self.steps + 1
        return self.head(self.second(self.first(self.frozen(x)).tanh()))


class Unusual(nn.Module):
    """Reaches its parameters in ways that only plain PyTorch follows."""

    def __init__(self, input_shape, outputs, way):
        super().__init__()
        self.way, self.first, self.head = way, nn.Linear(input_shape[0], 6), nn.Linear(6, outputs)
        self.twice, self.listed = nn.Sequential(self.first, self.first), [self.first.weight]
        self.norm = nn.BatchNorm1d(6, track_running_stats=False) if way == "norm" else None

    def no_weight_decay(self):
        return {"head.weight"} if self.way == "spared" else set()

    def forward(self, x):
        if self.way == "renorm":
            self.first.weight.data = torch.renorm(self.first.weight.data, 2, 0, 0.3)
        if self.way == "recomputed":
            return self.head(checkpoint(lambda x: self.twice(x).tanh(), x, use_reentrant=False))
        if self.way == "skipped" and len(x) != 4:
            return self.head(x)
        x = x @ self.listed[0].T if self.way == "listed" else self.twice(x)
        return self.head(self.norm(x) if self.norm else x.tanh())


def conv_net(input_shape, outputs):
    layers = nn.Conv2d(3, 4, 5, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(0.3), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(400, outputs))


def of_width(width=7):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, width), nn.Linear(width, 10))


def too_narrow():
    return nn.Sequential(nn.Flatten(), nn.Linear(5, 10))


def too_few_outputs():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 3))


def tagged(seed):
    """Sparse rows, some repeated, some empty and one a sum of two others."""
    rng = np.random.default_rng(seed)
    client = np.repeat(np.arange(6), [30, 1, 12, 7, 70, 2])
    x = (rng.random((len(client), 90)) < 0.06) * rng.random((len(client), 90))
    x[1], x[2], x[3], x[5], x[30], x[31:43] = x[0], x[0], 0, x[4] + x[6], 0, x[31]
    y = rng.random((len(client), 4)) < 0.3
    x = sparse.csr_array(x)
    return {"x_train": x, "y_train": y, "client_train": client, "x_test": x[::3], "y_test": y[::3]}


class Heir(FedAvg):
    pass


class MixesClients(fedrun.Algorithm):
    def client_update(self, clients):
        delta = clients.start - clients.train()
        return {"delta": delta / delta.norm()}


class ClipsJointly(fedrun.Algorithm):
    def client_update(self, clients):
        delta = clients.start - clients.train()
        return {"delta": delta * 50 / delta.norm() if delta.norm() > 50 else delta}


class Median(fedrun.Algorithm):
    def client_update(self, clients):
        delta = clients.start - clients.train()
        return {"delta": delta.median(dim=0).values.expand_as(delta)}


class OneMedian(fedrun.Algorithm):
    def client_update(self, clients):
        return {"delta": (clients.start - clients.train()).median(dim=0, keepdim=True).values}


class OwnTypes(fedrun.Algorithm):
    def server_gradient(self, mean, server):
        delta, state = mean["delta"], server.state
        state["rose"] = state.get("rose", delta > 0) ^ (delta > 0.01)
        state["total"] = state.get("total", 0) + delta.double() / 3
        return torch.where(state["rose"], delta, state["total"])


class Forgetful(fedrun.Algorithm):
    def client_update(self, clients):
        clients.state["undeclared"] = clients.train()
        return {"delta": clients.start - clients.weights}


class Noisy(fedrun.Algorithm):
    def client_update(self, clients):
        return {"delta": clients.start - clients.train() + 0.01 * clients.noise()}

    def server_gradient(self, mean, server):
        server.log["noisy/round"] = server.round
        return mean["delta"] + 0.01 * torch.randn_like(mean["delta"])


class Counting(fedrun.Algorithm):
    def __init__(self):
        self.calls = 0

    def server_gradient(self, mean, server):
        self.calls += 1
        return mean["delta"]


class Buggy(fedrun.Algorithm):
    def server_gradient(self, mean, server):
        return mean["delta"] * (1 / (server.round - 3))


class Doomed(FedPA):
    """Is killed in the round KILL_IN, or halfway through writing that of KILL_SAVING."""

    def server_gradient(self, mean, server):
        if str(server.round) == os.environ.get("KILL_IN"):
            os.kill(os.getpid(), signal.SIGKILL)
        if str(server.round) == os.environ.get("KILL_SAVING"):
            torch.save = _half_save
        return mean["delta"]


def _half_save(content, file):
    file.write(b"PK half a file")
    file.flush()
    os.kill(os.getpid(), signal.SIGKILL)


class Embedded(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.table, self.head = nn.Embedding(9, 4), nn.Linear(4, outputs)

    def forward(self, x):
        return self.head(self.table(x).mean(1))


def flambys_start(input_shape, outputs, start):
    torch.manual_seed(start)
    return Logit(input_shape, outputs)
