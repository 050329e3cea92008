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

_HEADS = 4


class Causal(nn.Module, ABC):
    """A whole sequence is classified by its mean state and its last one."""

    ignores_padding = True

    def __init__(
        self, features: int, outputs: int, tokens: TokenSpec | None, *, inner: int, width: int
    ) -> None:
        super().__init__()
        self._padding = tokens.padding if tokens else None
        self._per_position = bool(tokens and tokens.per_position)
        self.embedding = nn.Embedding(tokens.count, inner) if tokens else nn.Linear(features, inner)
        self.head = nn.Linear(width if self._per_position else 2 * width, outputs)

    @abstractmethod
    def states(self, x: Tensor) -> Tensor:
        """[rows, positions, width], each from its own position and those before it."""

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(self.embedding, nn.Linear):
            x = x.reshape(len(x), -1, self.embedding.in_features)
            states = self.states(self.embedding(x))
            return self.head(torch.cat([states.mean(1), states[:, -1]], 1))

        is_real = torch.ones_like(x, dtype=torch.bool)
        if self._padding is not None:
            is_real = x != self._padding
        order = (~is_real).argsort(
            dim=1, stable=True
        )  # Behind the tokens, padding changes nothing.
        states = self.states(self.embedding(x.where(is_real, 0).gather(1, order)))
        if self._per_position:
            return self.head(states.gather(1, order.argsort(1).unsqueeze(2).expand_as(states)))
        lengths, places = is_real.sum(1, keepdim=True), torch.arange(x.shape[1], device=x.device)
        masks = torch.stack([places < lengths, places == lengths - 1], 1).to(states.dtype)
        return self.head((masks / masks.sum(2, keepdim=True).clamp(min=1) @ states).flatten(1))


class LSTM(Causal):
    """LEAF's and TensorFlow Federated's Shakespeare model."""

    def __init__(
        self,
        features: int,
        outputs: int,
        tokens: TokenSpec | None,
        *,
        inner: int,
        width: int,
        depth: int,
    ) -> None:
        super().__init__(features, outputs, tokens, inner=inner, width=width)
        self.lstm = nn.LSTM(inner, width, depth, batch_first=True)

    def states(self, x: Tensor) -> Tensor:
        layers = self.lstm
        # The fused kernel has no batched form, and cuDNN's wants the weights in its own block.
        if x.is_cpu and not is_under_vmap(x):
            return layers(x)[0]
        for layer in range(layers.num_layers):
            names = "weight_ih", "weight_hh", "bias_ih", "bias_hh"
            of_input, of_state, *biases = (getattr(layers, f"{own}_l{layer}") for own in names)
            state = cell = x.new_zeros(len(x), layers.hidden_size)
            states = []
            for driven in F.linear(x, of_input, biases[0] + biases[1]).unbind(1):
                admit, keep, new, show = (driven + F.linear(state, of_state)).chunk(4, 1)
                cell = keep.sigmoid() * cell + admit.sigmoid() * new.tanh()
                states.append(state := show.sigmoid() * cell.tanh())
            x = torch.stack(states, 1)
        return x


class Block(nn.Module):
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


class Transformer(Causal):
    """Pre-norm. Positions enter as a penalty on distance (ALiBi), so any length works."""

    def __init__(
        self, features: int, outputs: int, tokens: TokenSpec | None, *, width: int, depth: int
    ) -> None:
        super().__init__(features, outputs, tokens, inner=width, width=width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.norm = nn.LayerNorm(width)

    def states(self, x: Tensor) -> Tensor:
        places = torch.arange(x.shape[1], dtype=x.dtype, device=x.device)
        back = places[:, None] - places
        slopes = 4.0 ** -torch.arange(_HEADS, dtype=x.dtype, device=x.device)
        bias = (-slopes[:, None, None] * back).masked_fill(back < 0, -math.inf)
        for block in self.blocks:
            x = block(x, bias)
        return self.norm(x)


def lstm(
    input_shape: tuple[int, ...],
    outputs: int,
    token_spec: TokenSpec | None,
    *,
    width: int,
    depth: int,
    embedding: int,
) -> nn.Module:
    table = token_spec.count * embedding if token_spec else 0
    check_size(table + width * (8 * width * depth + 2 * outputs), "model=lstm on this data")
    _check_length(input_shape, 24 * width * depth)
    features = _features(input_shape)
    return LSTM(features, outputs, token_spec, inner=embedding, width=width, depth=depth)


def transformer(
    input_shape: tuple[int, ...], outputs: int, token_spec: TokenSpec | None, width: int, depth: int
) -> nn.Module:
    if width % _HEADS:
        raise UsageError(f"model.width={width} must be a multiple of the {_HEADS} heads.")
    table = token_spec.count if token_spec else 0
    check_size(width * (table + 12 * width * depth + 2 * outputs), "model=transformer on this data")
    _check_length(input_shape, (_HEADS * (depth + 2) + 2) * input_shape[0] + 20 * width * depth)
    return Transformer(_features(input_shape), outputs, token_spec, width=width, depth=depth)


def _check_length(shape: tuple[int, ...], values_per_position: int) -> None:
    """A run starts with a training step on three whole rows."""
    what = f"Rows of {shape[0]:,} positions (see data.max_length)"
    limits.check_fits(3 * 4 * shape[0] * values_per_position, what)


def _features(shape: tuple[int, ...]) -> int:
    """At each position. An image is read line by line."""
    return shape[-1] if len(shape) > 1 else 1
