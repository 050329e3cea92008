"""Users' modules that do what the engine might not expect."""

import random

import numpy as np
import torch
from torch import nn


class Tokens(nn.Module):
    def __init__(self, outputs, **options):
        super().__init__()
        self.table, self.head = nn.Embedding(20, 8, **options), nn.Linear(8, outputs)

    def forward(self, x):
        return self.head(self.table(x.long()).mean(1))


class Headed(nn.Module):
    def __init__(self, input_shape, outputs):
        super().__init__()
        self.first, self.head = nn.Linear(input_shape[0], 6), nn.Linear(6, outputs)

    def forward(self, x):
        return self.head(self.between(self.first(x)))

    def between(self, x):
        return x


class FrozenStart(Headed):
    def __init__(self, input_shape, outputs, file=None):
        super().__init__(input_shape, outputs)
        self.first.requires_grad_(False)
        self.factors = torch.randn(6)  # neither a parameter nor a buffer
        if file:
            self.first.weight.data = torch.load(file)

    def between(self, x):
        return x * self.factors


class Rotary(Headed):
    def __init__(self, input_shape, outputs):
        super().__init__(input_shape, outputs)
        self.register_buffer("turn", torch.polar(torch.ones(3), torch.tensor([0.5, 1, 2])))

    def between(self, x):
        return torch.view_as_real(torch.view_as_complex(x.view(-1, 3, 2)) * self.turn).flatten(1)


class Constants(Headed):
    def __init__(self, input_shape, outputs):
        super().__init__(input_shape, outputs)
        self.register_buffer("large", torch.tensor(2**62 + 1))
        self.register_buffer("empty", torch.zeros(0))
        self.register_buffer("edges", torch.eye(6).to_sparse(), persistent=False)

    def between(self, x):
        return x @ self.edges.to_dense()


class Dropping(Headed):
    masks = []

    def __init__(self, input_shape, outputs, calls=1, inplace=False):
        super().__init__(input_shape, outputs)
        self.calls, self.inplace, self.drop = calls, inplace, nn.Dropout(0.5, inplace)

    def between(self, x):
        self.masks.clear()
        for _ in range(self.calls):
            ones = torch.ones(200)
            dropped = self.drop(ones)
            self.masks.append(tuple((ones if self.inplace else dropped).tolist()))
        return x


class RarelySkips(Headed):
    def between(self, x):
        return 0 * x if self.training and random.random() < 1e-6 else x


class CountsCalls(Headed):
    calls = 0

    def between(self, x):
        self.calls += 1
        return x


class Carries(Headed):
    last = None

    def between(self, x):
        if self.training:
            x = x if self.last is None else x + self.last
            self.last = x.detach().mean(0)
        return x


class Grows(Headed):
    def __init__(self, input_shape, outputs):
        super().__init__(input_shape, outputs)
        self.register_buffer("seen", torch.zeros(0))

    def between(self, x):
        if self.training:
            self.seen = torch.cat([self.seen, x.detach()[:, 0]])
        return x


class Ending(Headed):
    def __init__(self, input_shape, outputs, last):
        super().__init__(input_shape, outputs)
        self.last = last

    def forward(self, x):
        y = super().forward(x)
        return y.sigmoid() if self.last == "sigmoid" else getattr(y, self.last)(1)


class RulesOut(Headed):
    """Its logits are 1, 0 and −∞."""

    def forward(self, x):
        return 0 * super().forward(x) + torch.tensor([1, 0, -torch.inf])


class Attends(Headed):
    def __init__(self, input_shape, outputs):
        super().__init__(input_shape, outputs)
        self.attention = nn.TransformerEncoderLayer(2, 1, 4, dropout=0, batch_first=True)

    def between(self, x):
        return self.attention(x.view(-1, 3, 2)).flatten(1)


class Meddles(Headed):
    def __init__(self, input_shape, outputs):
        torch.set_default_dtype(torch.float64)
        super().__init__(input_shape, outputs)


def token_rows():
    """Return token ids, labels and clients. Id 0 occurs only from row 150 on."""
    x = np.random.default_rng(0).integers(1, 20, (400, 6))
    x[150:, 4:] = 0
    return x, x[:, 0] % 2, np.arange(400) // 40
