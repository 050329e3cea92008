"""Read a module's calls as a chain: simple layers, of which each takes the last one's outputs."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from fedrun.engine.network.calls import RESHAPING, Call, Recording, Value

Pair = tuple[int, int]


@dataclass(frozen=True)
class Dense:
    weight: str  # the parameter's name
    bias: str | None


@dataclass(frozen=True)
class Convolution:
    weight: str
    bias: str | None
    stride: Pair
    padding: Pair
    input_shape: tuple[int, ...]  # of one example, as (channels, height, width)
    output_shape: tuple[int, ...]


@dataclass(frozen=True)
class Pooling:
    is_max: bool  # If false, it takes the mean.
    size: Pair
    stride: Pair
    input_shape: tuple[int, ...]


@dataclass(frozen=True)
class Relu:
    pass


@dataclass(frozen=True)
class Dropout:
    rate: float


Layer = Dense | Convolution | Pooling | Relu | Dropout


@dataclass(frozen=True)
class Chain:
    """Reshaping is left out, since it keeps each example's values in their order."""

    input_shape: tuple[int, ...]  # of one example
    layers: tuple[Layer, ...]
    ends_in_log_softmax: bool
    output_shape: tuple[int, ...]  # of one example; empty if its only output has been squeezed

    @property
    def input_size(self) -> int:
        return math.prod(self.input_shape)

    @property
    def output_size(self) -> int:
        return math.prod(self.output_shape)

    @property
    def weighted(self) -> list[Dense | Convolution]:
        return [layer for layer in self.layers if isinstance(layer, Dense | Convolution)]

    @property
    def is_perceptron(self) -> bool:
        """Whether it is only dense layers, with a ReLU between each and the next."""
        kinds = [type(layer) for layer in self.layers]
        return kinds == [*[Dense, Relu] * (len(kinds) // 2), Dense] and not self.ends_in_log_softmax

    def without_dropout(self) -> "Chain":
        return replace(self, layers=tuple(x for x in self.layers if not isinstance(x, Dropout)))


class _NoLayer(Exception):
    pass


def read_chain(recording: Recording, parameters: list[str]) -> Chain | None:
    """Return None unless the calls are a chain that uses each of these parameters exactly once."""
    [x] = recording.arguments
    if not isinstance(x, Value) or not x.dtype.is_floating_point:
        return None
    latest, layers, ends_in_log_softmax = x, [], False
    for call in recording.calls:
        result = call.result
        keeps_rows = isinstance(result, Value) and result.shape[:1] == x.shape[:1]
        if ends_in_log_softmax or call.args[:1] != (latest,) or not keeps_rows:
            return None
        if result.dtype != x.dtype:
            return None
        if call.name == "log_softmax":
            ends_in_log_softmax = True
            if [*call.args[1:], call.kwargs.get("dim")][0] not in (1, -1) or len(latest.shape) != 2:
                return None
        elif call.name not in RESHAPING | {"float", "double", "to", "clone"}:
            try:
                layers.append(_read_layer(call))
            except _NoLayer:
                return None
        latest = result
    chain = Chain(x.shape[1:], tuple(layers), ends_in_log_softmax, latest.shape[1:])
    used = [name for layer in chain.weighted for name in (layer.weight, layer.bias) if name]
    is_whole = recording.result == latest and len(latest.shape) <= 2
    return chain if is_whole and sorted(used) == sorted(parameters) else None


def _read_layer(call: Call) -> Layer:
    _require(call.name in _READERS)
    return _READERS[call.name](call.result, *call.args, **call.kwargs)


# Each reader gets a call's result, and then the arguments of PyTorch's function.


def _dense(_: Value, input: Value, weight: Value, bias: Value | None = None) -> Layer:
    _require(len(input.shape) == len(weight.shape) == 2)
    return Dense(*_names(weight, bias))


def _convolution(
    result: Value,
    input: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Layer:
    _require(len(input.shape) == 4 and _pair(dilation) == (1, 1) and groups == 1)
    if padding == "same":
        _require(all(side % 2 for side in weight.shape[2:]))  # Else one side gets more.
        padding = [side // 2 for side in weight.shape[2:]]
    sides = _pair(0 if padding == "valid" else padding)
    return Convolution(
        *_names(weight, bias), _pair(stride), sides, input.shape[1:], result.shape[1:]
    )


def _max_pooling(
    _: Value,
    input: Value,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Layer:
    _require(len(input.shape) == 4 and _pair(dilation) == (1, 1))
    _require(_pair(padding) == (0, 0) and not (ceil_mode or return_indices))
    return Pooling(True, _pair(kernel_size), _pair(stride or kernel_size), input.shape[1:])


def _mean_pooling(
    _: Value,
    input: Value,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Layer:
    _require(len(input.shape) == 4 and _pair(padding) == (0, 0))
    _require(not ceil_mode and divisor_override is None)
    return Pooling(False, _pair(kernel_size), _pair(stride or kernel_size), input.shape[1:])


def _adaptive_pooling(result: Value, input: Value, output_size: Any) -> Layer:
    sides = list(zip(input.shape[2:], result.shape[2:], strict=True))
    _require(len(input.shape) == 4 and not any(old % new for old, new in sides))
    size = _pair([old // new for old, new in sides])
    return Pooling(False, size, size, input.shape[1:])


_READERS: dict[str, Callable[..., Layer]] = {
    "linear": _dense,
    "conv2d": _convolution,
    "max_pool2d": _max_pooling,
    "avg_pool2d": _mean_pooling,
    "adaptive_avg_pool2d": _adaptive_pooling,
    "relu": lambda *_, **__: Relu(),
    "keyed_dropout": lambda _, _input, rate, *__: Dropout(rate),
}


def _names(weight: Value, bias: Value | None) -> tuple[str, str | None]:
    _require(bias is None or bias.shape == weight.shape[:1])
    return str(weight.source), None if bias is None else str(bias.source)


def _pair(value: Any) -> Pair:
    sides = list(value) if isinstance(value, list | tuple) else [value]
    return int(sides[0]), int(sides[-1])


def _require(condition: bool) -> None:
    if not condition:
        raise _NoLayer
