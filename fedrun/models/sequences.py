"""Causal models of sequences. They take token ids, or floats as [positions, features]."""

import math
from abc import ABC, abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedrun.contracts.tokens import TokenSpec
from fedrun.errors import UsageError
from fedrun.models.small import check_size
from fedrun.support import limits
from fedrun.support.private_torch import is_under_vmap

Shape = tuple[int, ...]
_HEADS = 4


class CausalModel(nn.Module, ABC):
    """Predict at each position, or once per sequence from its mean and last hidden states.

    Each position is embedded as `dim` values, and each hidden state has `width` values.
    """

    ignores_padding = True

    def __init__(
        self, shape: Shape, outputs: int, tokens: TokenSpec | None, *, dim: int, width: int
    ) -> None:
        super().__init__()
        features = shape[-1] if len(shape) > 1 else 1  # An image is read line by line.
        self._padding = tokens.padding if tokens else None
        self._per_position = bool(tokens and tokens.per_position)
        self.embedding = nn.Embedding(tokens.count, dim) if tokens else nn.Linear(features, dim)
        self.head = nn.Linear(width if self._per_position else 2 * width, outputs)

    @abstractmethod
    def states(self, x: Tensor) -> Tensor:
        """Return the hidden states, [batch, positions, width]. They never see later positions."""

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(self.embedding, nn.Linear):
            x = x.reshape(x.shape[0], -1, self.embedding.in_features)
            states = self.states(self.embedding(x))
            return self.head(torch.cat([states.mean(1), states[:, -1]], 1))

        is_real = torch.ones_like(x, dtype=torch.bool)
        if self._padding is not None:
            is_real = x != self._padding
        # Move all padding to the end, where it cannot affect the states of the real tokens.
        order = (~is_real).argsort(dim=1, stable=True)
        states = self.states(self.embedding(x.where(is_real, 0).gather(1, order)))
        if self._per_position:
            return self.head(states.gather(1, order.argsort(1).unsqueeze(2).expand_as(states)))
        lengths = is_real.sum(1, keepdim=True)
        positions = torch.arange(x.shape[1], device=x.device)
        # The first mask gives the mean of the real states, and the second gives the last one.
        masks = torch.stack([positions < lengths, positions == lengths - 1], 1).to(states.dtype)
        return self.head((masks / masks.sum(2, keepdim=True).clamp(min=1) @ states).flatten(1))


class LSTM(CausalModel):
    """The Shakespeare model of LEAF and TensorFlow Federated."""

    def __init__(
        self,
        input_shape: Shape,
        outputs: int,
        token_spec: TokenSpec | None,
        *,
        width: int,
        depth: int,
        embedding: int,
    ) -> None:
        table_size = token_spec.count * embedding if token_spec else 0
        weights = table_size + width * (8 * width * depth + 2 * outputs)
        check_size(weights, "model=lstm on this data")
        _check_length(input_shape, 24 * width * depth)
        super().__init__(input_shape, outputs, token_spec, dim=embedding, width=width)
        self.lstm = nn.LSTM(embedding, width, depth, batch_first=True)

    def states(self, x: Tensor) -> Tensor:
        # The fused kernel does not work under vmap, and cuDNN needs the weights in one buffer.
        if x.is_cpu and not is_under_vmap(x):
            return self.lstm(x)[0]
        all_weights: list = self.lstm.all_weights
        for weight_ih, weight_hh, bias_ih, bias_hh in all_weights:
            state = cell = x.new_zeros(x.shape[0], self.lstm.hidden_size)
            states = []
            for from_input in F.linear(x, weight_ih, bias_ih + bias_hh).unbind(1):
                # These are the input, forget, cell and output gates, as `nn.LSTM` names them.
                i, f, g, o = (from_input + F.linear(state, weight_hh)).chunk(4, 1)
                cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
                state = o.sigmoid() * cell.tanh()
                states.append(state)
            x = torch.stack(states, 1)
        return x


class TransformerBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        attention = (q @ k.mT / math.sqrt(q.shape[-1]) + bias).softmax(-1)
        x = x + self.mix((attention @ v).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(CausalModel):
    """A transformer that encodes positions as a penalty on distance (ALiBi), for any length."""

    def __init__(
        self, input_shape: Shape, outputs: int, token_spec: TokenSpec | None, width: int, depth: int
    ) -> None:
        if width % _HEADS:
            raise UsageError(f"model.width={width} must be a multiple of the {_HEADS} heads.")
        vocab = token_spec.count if token_spec else 0
        weights = width * (vocab + 12 * width * depth + 2 * outputs)
        check_size(weights, "model=transformer on this data")
        _check_length(input_shape, (_HEADS * (depth + 2) + 2) * input_shape[0] + 20 * width * depth)
        super().__init__(input_shape, outputs, token_spec, dim=width, width=width)
        self.blocks = nn.ModuleList(TransformerBlock(width) for _ in range(depth))
        self.norm = nn.LayerNorm(width)

    def states(self, x: Tensor) -> Tensor:
        positions = torch.arange(x.shape[1], dtype=x.dtype, device=x.device)
        distance = positions[:, None] - positions
        slopes = 4.0 ** -torch.arange(_HEADS, dtype=x.dtype, device=x.device)
        bias = (-slopes[:, None, None] * distance).masked_fill(distance < 0, -math.inf)
        for block in self.blocks:
            x = block(x, bias)
        return self.norm(x)


def _check_length(shape: Shape, values_per_position: int) -> None:
    """Check that there is memory for the trial step on three examples, with which a run starts."""
    what = f"Rows of {shape[0]:,} positions (see data.max_length)"
    limits.check_fits(3 * 4 * shape[0] * values_per_position, what)
