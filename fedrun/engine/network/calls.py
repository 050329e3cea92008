"""Record the calls to PyTorch that some code makes, and stop at any that cannot be repeated."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fedrun.support import trees
from fedrun.support.private_torch import flatten_tree

RESHAPING = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous"}
# These draw nothing, never wait for a GPU, and give the same results in any memory format.
_REPEATABLE = RESHAPING | set(
    """
    linear matmul mm bmm addmm einsum conv1d conv2d conv3d conv_transpose1d conv_transpose2d
    embedding lstm gru rnn_tanh rnn_relu keyed_dropout
    relu relu6 leaky_relu prelu elu selu gelu silu mish tanh sigmoid hardtanh hardswish hardsigmoid
    softplus softmax log_softmax logsumexp normalize cosine_similarity
    batch_norm group_norm layer_norm instance_norm rms_norm
    max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d
    adaptive_avg_pool2d adaptive_max_pool1d adaptive_max_pool2d
    add radd iadd sub rsub isub mul rmul imul div truediv rtruediv itruediv rdiv neg pow
    abs sqrt rsqrt square exp log log1p clamp sum mean max min amax var std norm argmax
    eq ne gt ge lt le invert zeros_like ones_like new_zeros new_ones float double long type_as
    getitem cat concat stack chunk split unbind permute transpose movedim t T mT expand repeat
    view_as clone detach cross_entropy nll_loss mse_loss l1_loss smooth_l1_loss huber_loss kl_div
    binary_cross_entropy_with_logits
    """.split()  # noqa: SIM905
)
_QUERIES = {"shape", "size", "dim", "ndim", "numel", "len", "dtype", "is_floating_point"}
_QUERIES |= {"device", "is_cpu", "is_cuda", "requires_grad"}


class Untraceable(BaseException):
    """Its text says why. It is no `Exception`, so that the traced code does not catch it."""


@dataclass(frozen=True)
class Value:
    """Stands for a tensor in a recording."""

    source: str | int  # the tensor's name, or the number of the call that made it
    shape: tuple[int, ...]
    dtype: torch.dtype


class Call(NamedTuple):
    name: str  # without underscores at its ends, so `relu_` is "relu"
    args: tuple
    kwargs: dict[str, Any]
    result: Any

    @property
    def tensors(self) -> list[Value]:
        return [
            leaf for leaf in flatten_tree((self.args, self.kwargs))[0] if isinstance(leaf, Value)
        ]


class Recording(NamedTuple):
    arguments: tuple
    calls: list[Call]
    result: Any


@torch.enable_grad()
def record(
    code: Callable[..., Any], arguments: list[Any], given: Mapping[str, Tensor]
) -> tuple[Recording, Any]:
    """Run `code(*arguments)`, which may also use the given tensors. Return its result as well."""
    named = {f"argument {at}": tensor for at, tensor in enumerate(trees.tensors_in(arguments))}
    recorder = Recorder({**given, **named})
    described = recorder.describe(arguments)
    with recorder:
        result = code(*arguments)
    return Recording(described, recorder.calls, recorder.describe(result)), result


class Recorder(TorchFunctionMode):
    def __init__(self, given: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self._known: dict[int, tuple[Value, Tensor]] = {}  # by id, which a kept tensor keeps too
        for name, tensor in given.items():
            self.remember(name, tensor)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_attribute = func.__name__ == "__get__"
        name = (func.__self__ if is_attribute else func).__name__.strip("_")
        if name in _QUERIES:
            return func(*args, **kwargs)
        if not torch.is_grad_enabled():  # as `torch.no_grad` and `torch.autograd.Function` do
            self.refuse("it switches autograd off")
        if not _is_repeatable(name, args, kwargs):
            self.refuse(f"it calls {name}")
        described = self.describe(args), self.describe(kwargs)
        result = func(*args, **kwargs)
        if not name.startswith("dropout"):  # That is switched off, and returns its input.
            for tensor in [result] if isinstance(result, Tensor) else trees.tensors_in(result):
                self.remember(len(self.calls), tensor)
            self.calls.append(Call(name, *described, self.describe(result)))
        return result

    def describe(self, tree: Any) -> Any:
        """Put a `Value` for each tensor. The result is the same on every device."""
        if isinstance(tree, Tensor):
            if id(tree) not in self._known:
                self.meet_unknown(tree)
            return self._known[id(tree)][0]
        if isinstance(tree, list | tuple):
            return tuple(map(self.describe, tree))
        if isinstance(tree, Mapping):
            return {key: self.describe(value) for key, value in tree.items()}
        if isinstance(tree, np.ndarray):
            self.refuse("it computes with a NumPy array")
        if isinstance(tree, np.generic):
            return tree.item()
        if isinstance(tree, int | float | str | slice | torch.dtype | torch.memory_format):
            return tree
        return None if tree is None else type(tree).__name__

    def refuse(self, reason: str) -> None:
        raise Untraceable(reason)

    def meet_unknown(self, tensor: Tensor) -> None:
        raise Untraceable("it uses a tensor that is neither a parameter nor a buffer")

    def remember(self, source: str | int, tensor: Tensor) -> None:
        self._known[id(tensor)] = Value(source, tuple(tensor.shape), tensor.dtype), tensor


def _is_repeatable(name: str, args: tuple, kwargs: dict[str, Any]) -> bool:
    if name.startswith("dropout"):  # Unless it is switched off, it draws from torch's generator.
        return kwargs.get("training") is False or kwargs.get("p") == 0
    if name == "getitem":  # A mask or a list of indices would wait for a GPU.
        parts = args[1] if isinstance(args[1], tuple) else [args[1]]
        ends = [end for x in parts for end in ([x.start, x.stop] if isinstance(x, slice) else [x])]
        return all(end is ... or isinstance(end, int | None) for end in ends)
    if name == "to":
        return all(isinstance(other, torch.dtype) for other in [*args[1:], *kwargs.values()])
    if name in ("zeros", "ones", "arange"):  # Without a device, the tensor would need an upload.
        return "device" in kwargs
    if name in ("pad", "interpolate"):  # The deterministic gradients of other modes sort.
        return kwargs.get("mode") in ("constant", "nearest")
    if name == "masked_fill":
        return isinstance(args[-1], int | float)
    if name == "where":  # With one argument, it lists indices.
        return len(args) == 3
    return name in _REPEATABLE
