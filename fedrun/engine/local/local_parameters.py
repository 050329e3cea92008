"""The parameters and buffers that stay with each client, and so are never sent."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor, nn

from fedrun.contracts.part import Named
from fedrun.engine.network.layout import Layout
from fedrun.engine.network.network import dense_buffers
from fedrun.errors import UsageError, nearest

_PREFIX = "local/"  # of their names in a client's state
_HOST = torch.device("cpu")


class LocalParameters:
    def __init__(self, module: nn.Module, chosen: Collection[str]) -> None:
        self._layout = Layout(module)
        views = {name: own for name, own in module.named_parameters() if own.requires_grad}
        buffers = dense_buffers(module)
        names = _tensor_names(module, [chosen] if isinstance(chosen, str) else chosen)
        self.parameters = [name for name in views if name in names]
        self.buffers = [name for name in buffers if name in names]
        initial = views | buffers
        self.bytes = sum(initial[name].nbytes for name in self.parameters + self.buffers)
        self.sent_size = self._layout.size - sum(views[name].numel() for name in self.parameters)
        self._sent: dict[torch.device, Tensor] = {}  # places in the flat weights
        if self.parameters:
            is_sent = {
                name: torch.full(own.shape, name not in names) for name, own in views.items()
            }
            self._sent[_HOST] = self._layout.flatten(is_sent).nonzero().flatten()

    def __bool__(self) -> bool:
        return bool(self.parameters or self.buffers)

    def first_tensors(
        self, weights: Tensor, buffers: Named, states: Sequence[Named]
    ) -> tuple[Tensor, Named]:
        """What clients with these states start from: the global model, with their own parts."""
        buffers = {name: own.expand(len(states), *own.shape) for name, own in buffers.items()}
        if not self:
            return weights, buffers
        weights = weights.repeat(len(states), 1)
        buffers |= {name: buffers[name].clone() for name in self.buffers}
        for name, rows in self._tensors(weights, buffers).items():
            for row, state in zip(rows, states, strict=True):
                if name in state:
                    row.copy_(state[name], non_blocking=True)
        return weights, buffers

    def state_of(self, weights: Tensor, buffers: Named) -> Named:
        """What clients keep of their trained tensors, [clients, ...]."""
        return self._tensors(weights, buffers) if self else {}

    def sent_buffers(self, buffers: Named) -> Named:
        return {name: own for name, own in buffers.items() if name not in self.buffers}

    def narrowed(self, vectors: Tensor) -> Tensor:
        """[..., parameters], less those that stay."""
        return vectors[..., self._sent_on(vectors.device)] if self.parameters else vectors

    def widened(self, vector: Tensor) -> Tensor:
        """With zeros for those that stay."""
        if not self.parameters:
            return vector
        return vector.new_zeros(self._layout.size).index_copy_(
            0, self._sent_on(vector.device), vector
        )

    def _sent_on(self, device: torch.device) -> Tensor:
        if device not in self._sent:
            self._sent[device] = self._sent[_HOST].to(device)
        return self._sent[device]

    def _tensors(self, weights: Tensor, buffers: Named) -> Named:
        tensors = self._layout.views(weights) | buffers
        return {_PREFIX + name: tensors[name] for name in self.parameters + self.buffers}


def _tensor_names(module: nn.Module, chosen: Collection[str]) -> set[str]:
    """A tied tensor is chosen by any of its names, and goes by the first."""
    first_names = {
        id(own): name for name, own in [*module.named_parameters(), *module.named_buffers()]
    }
    tensors: Named = dict(module.named_parameters(remove_duplicate=False))
    tensors.update(module.named_buffers(remove_duplicate=False))
    names = set()
    for prefix in chosen:
        found = [name for name in tensors if not prefix or f"{name}.".startswith(f"{prefix}.")]
        if not found:
            raise UsageError(
                f"local_parameters names '{prefix}', and the model has no such tensor, nor such a "
                f"layer with one.{nearest(prefix, tensors)}"
            )
        names |= {first_names[id(tensors[name])] for name in found}
    return names
