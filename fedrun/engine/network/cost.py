"""What one example costs a module, from which the plan sizes its chunks."""

import math
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from fedrun.support.private_torch import is_view


class Cost(TorchFunctionMode):
    """Adds up what the operations of a forward pass cost for each example."""

    def __init__(self, rows: int, parameters: int) -> None:
        super().__init__()
        self._rows = rows
        self._parameters, self._products = parameters, 0
        self.functions: set[str] = set()  # the names of all that were called
        self.activations = self.widest = 0  # values made by all operations, and by the largest

    @property
    def flops(self) -> float:
        """Of a training step: products only, forward and backward."""
        return 6.0 * max(self._products, self._parameters)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        self.functions.add(name := getattr(function, "__name__", ""))
        if name == "lstm":  # Every weight is used at every position, and four gates are kept.
            self._products += (
                args[0].numel() // args[0].shape[-1] // self._rows * sum(map(Tensor.numel, args[2]))
            )
            self.activations += 6 * args[4] * result[0].numel() // self._rows
            self.widest = max(self.widest, result[0].numel() // self._rows)
        if not isinstance(result, Tensor) or not result.requires_grad:
            return result
        values = result.numel() // self._rows
        if len(args) > 1 and name.startswith(("linear", "conv")):
            self._products += values * math.prod(args[1].shape[1:])
        elif len(args) > 1 and name == "addmm":
            self._products += values * args[1].shape[-1]
        elif args and name.strip("_") in ("matmul", "mm", "bmm"):
            self._products += values * args[0].shape[-1]
        elif is_view(result) or any(result is given for given in args):
            return result  # a view, or a change in place
        self.activations += values
        self.widest = max(self.widest, values)
        return result
