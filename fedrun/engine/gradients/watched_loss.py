"""Make an algorithm's loss fit for a CUDA graph, by finding all the tensors that it reads.

Besides its batch, a loss may read tensors of this round, such as the server's prototypes. They
become inputs of the graph, so that the graph serves later rounds too.
"""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode

from fedrun.contracts.batch import Batch
from fedrun.engine.gradients.custom_loss import CustomLoss
from fedrun.engine.network.calls import Recorder
from fedrun.engine.network.probe import python_rng_state
from fedrun.support import trees

_MOST_OUTSIDE_VALUES = 2**20  # Each graph keeps its own copy of them.


class LossCalls(NamedTuple):
    text: str  # It is equal for losses that make the same calls, with the same numbers.
    outside: list[Tensor]  # the tensors that the loss reads, other than those of its batch


def watched(loss: CustomLoss, shape: Hashable) -> CustomLoss:
    """Return the same loss, which also notes its calls, or None, in `loss.calls_by_shape`."""

    def function(batch: Batch) -> Tensor:
        counts = None if loss.label_counts is None else batch.label_counts
        of_batch = [batch.inputs, batch.targets, batch.outputs, batch.features, counts]
        tensors = trees.tensors_in([*of_batch, dict(batch.references)])
        watcher = _Watcher({f"batch {at}": tensor for at, tensor in enumerate(tensors)})
        rng_state = python_rng_state()
        with watcher:
            losses = loss.function(batch)
        outside = watcher.outside
        can_copy = all(tensor.is_cuda and not tensor.requires_grad for tensor in outside)
        is_small = sum(map(Tensor.numel, outside)) <= _MOST_OUTSIDE_VALUES
        is_fit = watcher.is_repeatable and can_copy and is_small and rng_state == python_rng_state()
        text = repr([watcher.calls, watcher.describe(losses)])
        loss.calls_by_shape[shape] = LossCalls(text, outside) if is_fit else None
        return losses

    return replace(loss, function=function)


def with_tensors(loss: CustomLoss, old: list[Tensor], new: list[Tensor]) -> CustomLoss:
    """Return the same loss, which reads each new tensor in place of the old one."""

    def function(batch: Batch) -> Tensor:
        with _Substitution(dict(zip(map(id, old), new, strict=True))):
            return loss.function(batch)

    return replace(loss, function=function)


class _Watcher(Recorder):
    """Lets the loss run to its end whatever it does, since this is a real step."""

    def __init__(self, given: dict[str, Tensor]) -> None:
        super().__init__(given)
        self.is_repeatable = True
        self.outside: list[Tensor] = []

    def refuse(self, reason: str) -> None:
        self.is_repeatable = False

    def meet_unknown(self, tensor: Tensor) -> None:
        self.remember(f"outside {len(self.outside)}", tensor)
        self.outside.append(tensor)


class _Substitution(TorchFunctionMode):
    def __init__(self, by_id: dict[int, Tensor]) -> None:
        super().__init__()
        self._by_id = by_id

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = trees.map_tensors(lambda x: self._by_id.get(id(x), x), (args, kwargs or {}))
        return func(*args, **kwargs)
