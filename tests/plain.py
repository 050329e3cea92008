"""Federated rounds as a plain PyTorch loop, with one copy of the module for each client."""

import copy

import torch
import torch.nn.functional as F
from support import assert_close, simulate

from fedrun.support import seeds


def batches(config, round, client, size):
    """Return the same batches of row indices as fedrun draws."""
    rng = seeds.generator(0, "shuffle", round, client)
    width = size if config.batch_size == "full" else config.batch_size
    steps = config.epochs * (config.steps_per_epoch or -(-size // width))
    passes = (torch.tensor(rng.permutation(size)).split(width) for _ in range(steps))
    return [batch for one_pass in passes for batch in one_pass][:steps]


class Loop:
    """FedAvg with every client in every round. Subclasses change the step, or what stays local."""

    local = ()

    def __init__(self, experiment):
        self.config, self.data = experiment.settings.client, experiment.data
        self.model = copy.deepcopy(experiment.network.module)
        self.previous = {}  # each client's trained copy

    def backward(self, model, x, y, client):
        F.cross_entropy(model(x), y, reduction=self.config.reduction).backward()

    def optimizer(self, model):
        config, spared = self.config, getattr(model, "no_weight_decay", set)()
        groups = [
            {"params": [value], "weight_decay": 0 if name in spared else config.weight_decay}
            for name, value in model.named_parameters()
        ]
        if config.optimizer == "adamw":
            return torch.optim.AdamW(groups, config.lr)
        return torch.optim.SGD(groups, config.lr, config.momentum)

    def steps(self, round, client, size):
        return batches(self.config, round, client, size)

    def train(self, round, client):
        rows = self.data.examples_of([client])
        model = copy.deepcopy(self.model).train()
        if client in self.previous:
            previous = self.previous[client].state_dict()
            model.load_state_dict(
                {k: previous[k] for k in previous if k.startswith(self.local)}, strict=False
            )
        x, y, optimizer = torch.tensor(rows.x), torch.tensor(rows.y), self.optimizer(model)
        for batch in self.steps(round, client, len(y)):
            optimizer.zero_grad()
            self.backward(model, x[batch], y[batch], client)
            if self.config.clip_norm:
                torch.nn.utils.clip_grad_norm_(model.parameters(), self.config.clip_norm)
            optimizer.step()
        return model

    def weights(self):
        return self.data.sizes

    def round(self, round):
        trained = {client: self.train(round, client) for client in range(len(self.data.sizes))}
        shares = self.weights() / self.weights().sum()
        states = [model.state_dict() for model in trained.values()]
        for name, value in self.model.state_dict().items():
            if not name.startswith(self.local) and not all(
                state[name].equal(value) for state in states
            ):
                wide = torch.promote_types(value.dtype, torch.float64)
                changes = torch.stack(
                    [state[name].to(wide) - value.to(wide) for state in states], -1
                )
                mean = value + changes @ torch.tensor(shares, dtype=wide)
                value.copy_(mean if value.dtype == wide else mean.round())
        self.previous = trained


def assert_equals_a_plain_loop(line, kind=Loop, rounds=1, tolerance=1e-12):
    loop = kind(simulate(f"{line} rounds=0").experiment)
    for round in range(1, rounds + 1):
        loop.round(round)
    run = simulate(f"{line} rounds={rounds}")
    assert_close(run.model, dict(loop.model.state_dict()), tolerance)
    return run, loop
