"""Keep the inputs and outputs of wide dense layers, whose gradients are then never stored."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial

from torch import Tensor, nn

# For a dense layer with this many weights, storing the gradient costs more than computing it.
_LEAST_WEIGHTS = 2**17


class WideLayers:
    def __init__(self) -> None:
        # The latest input and output of each, by its weight's index among the trained parameters.
        self.calls: dict[int, tuple[Tensor, Tensor]] = {}
        self.count = 0
        self._is_recording = False

    def watch(self, module: nn.Module, used_once: Collection[str], may_be_changed: bool) -> None:
        """Watch the wide ones among these weights. Say if an output may be changed in place."""
        trained = [(name, p) for name, p in module.named_parameters() if p.requires_grad]
        for index, (name, weight) in enumerate(trained):
            layer = module.get_submodule(name.rpartition(".")[0])
            is_dense = type(layer) is nn.Linear and weight is layer.weight
            if is_dense and name in used_once and weight.numel() >= _LEAST_WEIGHTS:
                layer.register_forward_hook(partial(self._record, index, may_be_changed))
                self.count += 1

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Outside this block the hooks do nothing, so a trace does not see them."""
        self._is_recording = True
        try:
            yield
        finally:
            self._is_recording = False

    def _record(
        self, index: int, may_be_changed: bool, _layer: nn.Module, inputs: tuple, output: Tensor
    ) -> Tensor:
        if not (self._is_recording and inputs and output.requires_grad):
            return output
        self.calls[index] = inputs[0].flatten(0, -2), output
        return output.clone() if may_be_changed else output
