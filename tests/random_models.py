"""Small random modules from torch's common layers, on sequences of [steps, features]."""

import numpy as np
import torch
from torch import nn

STEPS, WIDTH = 3, 4


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layer = kind(WIDTH, WIDTH, batch_first=True)

    def forward(self, x):
        return self.layer(x)[0]


class Cell(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.cell = kind(WIDTH, WIDTH)

    def forward(self, x):
        state, outputs = None, []
        for step in x.unbind(1):
            state = self.cell(step, state)
            outputs.append(state[0] if isinstance(state, tuple) else state)
        return torch.stack(outputs, 1)


class Attention(nn.Module):
    def __init__(self, masked):
        super().__init__()
        self.layer = nn.MultiheadAttention(WIDTH, 2, batch_first=True)
        self.register_buffer("mask", torch.ones(STEPS, STEPS).triu(1).bool() if masked else None)

    def forward(self, x):
        return x + self.layer(x, x, x, attn_mask=self.mask, need_weights=self.mask is None)[0]


class Lookup(nn.Module):
    """Looks up the bucket of each step's first feature. The padding row is a rare one."""

    def __init__(self, kind, **options):
        super().__init__()
        self.table = kind(7, WIDTH, **options)

    def forward(self, x):
        ids = (2 * x[..., 0]).round().clamp(-3, 3).long() + 3
        return x + self.table(ids).view(len(x), -1, WIDTH)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.second.weight = self.first.weight

    def forward(self, x):
        return self.second(self.first(x).tanh())


class Unused(nn.Module):
    def __init__(self):
        super().__init__()
        self.spare = nn.Linear(2, 2)

    def forward(self, x):
        return x


class Buffered(nn.Module):
    def __init__(self, dtype, changes):
        super().__init__()
        self.changes = changes
        values = torch.arange(WIDTH) * (1 + 1j if dtype.is_complex else 1)
        self.register_buffer("values", values.to(dtype))

    def forward(self, x):
        if self.training and self.changes:
            self.values = ~self.values if self.values.dtype == torch.bool else self.values + 1
        return x * torch.cos(self.values.to(torch.complex128).abs())


BUFFER_TYPES = [torch.bool, torch.uint8, torch.int32, torch.int64, torch.float16, torch.complex128]
LAYERS = [
    lambda rng: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()),
    lambda rng: nn.Linear(WIDTH, WIDTH).requires_grad_(False),
    lambda rng: nn.Conv1d(STEPS, STEPS, 3, padding=1, groups=int(rng.choice([1, STEPS]))),
    lambda rng: Recurrent([nn.LSTM, nn.GRU, nn.RNN][rng.integers(3)]),
    lambda rng: Cell([nn.LSTMCell, nn.GRUCell, nn.RNNCell][rng.integers(3)]),
    lambda rng: Attention(rng.random() < 0.5),
    lambda rng: nn.TransformerEncoderLayer(WIDTH, 2, 5, dropout=0, batch_first=True),
    lambda rng: Lookup(nn.Embedding, padding_idx=[None, 0, -1][rng.integers(3)]),
    lambda rng: Lookup(nn.Embedding, scale_grad_by_freq=True),
    lambda rng: Lookup(nn.EmbeddingBag, padding_idx=[None, 0][rng.integers(2)]),
    lambda rng: nn.BatchNorm1d(STEPS, momentum=[0.1, None][rng.integers(2)]),
    lambda rng: nn.InstanceNorm1d(STEPS, affine=True, track_running_stats=rng.random() < 0.5),
    lambda rng: nn.GroupNorm(1, STEPS),
    lambda rng: [nn.LayerNorm, nn.RMSNorm][rng.integers(2)](WIDTH),
    lambda rng: nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH)),
    lambda rng: nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)),
    lambda rng: nn.PReLU(),
    lambda rng: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(0.3, rng.random() < 0.5)),
    lambda rng: Tied(),
    lambda rng: Unused(),
    lambda rng: Buffered(BUFFER_TYPES[rng.integers(len(BUFFER_TYPES))], rng.random() < 0.5),
    lambda rng: Buffered(BUFFER_TYPES[rng.integers(len(BUFFER_TYPES))], rng.random() < 0.5),
]


def build(number, outputs):
    """Each kind of layer in turn, among others at random."""
    rng = np.random.default_rng(number)
    kinds = rng.permutation([number % len(LAYERS), *rng.integers(len(LAYERS), size=2)])
    layers = [LAYERS[kind](rng) for kind in kinds]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(STEPS * WIDTH, outputs))
