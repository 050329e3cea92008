"""Users' parts that between them use every hook of every contract."""

import math

import numpy as np
import torch
from torch import nn

import fedrun
from fedrun.tasks import Multiclass


class NoisyServer(fedrun.Algorithm):
    def first_server_state(self, start):
        return {"anchor": start, "turns": torch.zeros(2, 3, device=start.device)}

    def server_gradient(self, mean, server):
        server.state["turns"] += server.cohort
        pull = server.start - server.state["anchor"]
        return mean["delta"] + 0.01 * pull + 1e-3 * server.noise()


class Remembering(fedrun.Algorithm):
    """Starts from a random state, and keeps the very tensor that it sends."""

    def __init__(self, in_place=False):
        self.in_place = in_place

    def first_client_state(self, start):
        return {"last": 0.01 * torch.randn(len(start)).to(start)}

    def client_update(self, clients):
        clients.state["last"] = clients.start - clients.train() + 0.5 * clients.state["last"]
        return {"delta": clients.state["last"]}

    def server_gradient(self, mean, server):
        return mean["delta"].mul_(0.5) if self.in_place else mean["delta"] * 0.5


class Signs(fedrun.Algorithm):
    def client_update(self, clients):
        delta = clients.start - clients.train()
        return {"delta": delta, "signs": delta.sign()}

    def server_gradient(self, mean, server):
        return 0.01 * mean["signs"]


class Smoothing(fedrun.Stage):
    server_state = "m"

    def __init__(self, in_place=False):
        self.in_place = in_place

    def send(self, update, client):
        halved = update["delta"].mul_(0.5) if self.in_place else update["delta"] * 0.5
        return update | {"delta": halved} | ({"smoothing/odd": 1} if client.id % 2 else {})

    def adjust(self, mean, server):
        server.state["m"] = 0.5 * server.state["m"] + mean["delta"]
        return mean | {"delta": server.state["m"], "smoothing/on": 1}


class TopK(fedrun.Stage):
    client_state = ("error",)

    def __init__(self, fraction=0.3):
        self.fraction = fraction

    def send(self, update, client):
        error = client.state["error"].add_(update["delta"])
        largest = error.abs().topk(math.ceil(self.fraction * len(error))).indices
        sent = torch.zeros_like(error).index_copy_(0, largest, error[largest])
        error -= sent
        return update | {"delta": sent, "topk/left": error.norm()}


class Colluding(fedrun.Stage):
    """Client 0 trains on flipped labels, and client 1 sends the opposite of the mean."""

    def relabel(self, targets, client):
        return targets.flip(1) if client.id == 0 else targets

    def gather(self, updates, server):
        if 1 in server.ids:
            updates["delta"][server.ids.index(1)] = -updates["delta"].mean(0)
        return updates


class Private(fedrun.Stage):
    """Clips to a norm that adapts, and adds noise even when nobody came."""

    acts_on_empty_rounds = True

    def first_server_state(self, start):
        return {"clip": start.new_ones(())}

    def send(self, update, client):
        factor = (client.server_state["clip"] / update["delta"].norm()).clamp(max=1)
        jitter = 1e-4 * client.noise(update["delta"])
        return update | {"delta": factor * update["delta"] + jitter, "unclipped": factor == 1}

    def adjust(self, mean, server):
        server.log["private/clip"] = server.state["clip"]
        server.state["clip"] = server.state["clip"] * math.exp(0.1 - 0.2 * mean.get("unclipped", 0))
        return mean | {"delta": mean["delta"] + 1e-3 * server.noise()}


class Unreliable(fedrun.Participation):
    """Nobody comes in every third round, and each client does a part of its steps."""

    def draw(self, population):
        count = 0 if population.round % 3 == 0 else population.cohort
        ids = population.rng.choice(len(population), count, replace=False)
        return fedrun.Cohort(ids, steps=population.rng.integers(1, population.steps[ids] + 1))


class Late(fedrun.Participation):
    """Odd clients answer `delay` rounds after they got θ."""

    def __init__(self, delay=2):
        self.delay = delay

    def draw(self, population):
        ids, now = np.arange(population.cohort), population.round
        clock = population.state.get("clock", torch.zeros(())) + population.rng.random()
        population.state["clock"] = clock
        return fedrun.Cohort(
            ids,
            staleness=ids % 2 * min(self.delay, now - 1),
            pending=range(max(1, now + 1 - self.delay), now + 1),
            clock=clock,
        )


class Repeated(Multiclass):
    """A row of class k counts as k + 1 rows."""

    def sizes(self, targets):
        return targets.argmax(1) + 1

    def loss(self, outputs, targets):
        return super().loss(outputs, targets) * self.sizes(targets)

    def row_metrics(self, outputs, targets):
        return {"accuracy": super().row_metrics(outputs, targets)["accuracy"] * self.sizes(targets)}


def normed(input_shape, outputs):
    first = nn.Linear(math.prod(input_shape), 5)
    return nn.Sequential(nn.Flatten(), first, nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, outputs))


class BySize(fedrun.Stage):
    """Weights each update by its client's part of all rows."""

    def __init__(self, sizes):
        self.total = sizes.sum()

    def send(self, update, client):
        return update | {"delta": update["delta"] * client.size / self.total}


class WithLora(torch.nn.Module):
    """A frozen random layer with a low-rank change, and a head."""

    def __init__(self, input_shape, outputs, starts_at_zero=True):
        super().__init__()
        features = torch.Size(input_shape).numel()
        self.frozen = torch.nn.Linear(features, 48).requires_grad_(False)
        self.lora_A = torch.nn.Linear(features, 4, bias=False)
        self.lora_B = torch.nn.Linear(4, 48, bias=False)
        self.head = torch.nn.Linear(48, outputs)
        if starts_at_zero:
            torch.nn.init.zeros_(self.lora_B.weight)

    def forward(self, x):
        x = x.flatten(1)
        return self.head((self.frozen(x) + self.lora_B(self.lora_A(x))).tanh())
