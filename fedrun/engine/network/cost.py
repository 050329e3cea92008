"""Measure the arithmetic and memory of one example, to decide how many clients train together."""

import math
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from fedrun.support.private_torch import is_view


class Cost(TorchFunctionMode):
    """Add up the cost per example of the forward pass that runs inside this context."""

    def __init__(self, batch_size: int, parameter_count: int) -> None:
        super().__init__()
        self._batch_size, self._parameter_count = batch_size, parameter_count
        self._products = 0  # multiplications in matrix products and convolutions
        self.functions: set[str] = set()  # the names of the torch functions that were called
        self.activations = self.largest_activation = (
            0  # output values of all operations, and of the largest
        )

    @property
    def flops(self) -> float:
        """Estimate the FLOPs of one example's forward and backward pass, from products only."""
        return 6.0 * max(self._products, self._parameter_count)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        self.functions.add(name)
        if name == "lstm":  # Every weight is used at every position, and four gates are stored.
            x, weights, layer_count = args[0], args[2], args[4]
            positions = x.numel() // x.shape[-1] // self._batch_size
            self._products += positions * sum(map(Tensor.numel, weights))
            self.activations += 6 * layer_count * result[0].numel() // self._batch_size
            self.largest_activation = max(
                self.largest_activation, result[0].numel() // self._batch_size
            )
        if not isinstance(result, Tensor) or not result.requires_grad:
            return result
        values = result.numel() // self._batch_size
        if len(args) > 1 and name.startswith(("linear", "conv")):
            self._products += values * math.prod(args[1].shape[1:])
        elif len(args) > 1 and name == "addmm":
            self._products += values * args[1].shape[-1]
        elif args and name.strip("_") in ("matmul", "mm", "bmm"):
            self._products += values * args[0].shape[-1]
        elif is_view(result) or any(result is argument for argument in args):
            return result  # A view or an in-place operation takes no new memory.
        self.activations += values
        self.largest_activation = max(self.largest_activation, values)
        return result
