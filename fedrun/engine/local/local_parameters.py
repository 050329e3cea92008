"""Local parameters: the parameters and buffers that stay with each client and are never sent."""

from collections.abc import Collection, Sequence
from functools import cache

import torch
from torch import Tensor, nn

from fedrun.contracts.layout import Layout, find_tensor_names
from fedrun.contracts.part import Named
from fedrun.engine.network.network import mutable_buffers

_PREFIX = "local/"  # precedes a local tensor's name in a client's state


class LocalParameters:
    """Separates a model's local tensors from the sent ones. `bool(self)` says if any is local."""

    def __init__(self, module: nn.Module, chosen: Collection[str]) -> None:
        self._layout = Layout(module)
        trained = {name: value for name, value in module.named_parameters() if value.requires_grad}
        buffers = mutable_buffers(module)
        chosen = [chosen] if isinstance(chosen, str) else chosen
        local = find_tensor_names(module, chosen, "local_parameters")
        self.parameters = [name for name in trained if name in local]
        self.buffers = [name for name in buffers if name in local]
        tensors = trained | buffers
        self.bytes = sum(tensors[name].nbytes for name in self.parameters + self.buffers)
        self.sent_size = self._layout.size - sum(trained[name].numel() for name in self.parameters)
        if self.parameters:
            is_sent = {name: torch.full(trained[name].shape, name not in local) for name in trained}
            indices = self._layout.flatten(is_sent).nonzero().flatten()
            self._sent_indices = cache(indices.to)  # It takes a device, and copies only once.

    def __bool__(self) -> bool:
        return bool(self.parameters or self.buffers)

    def start_tensors(
        self, weights: Tensor, buffers: Named, states: Sequence[Named]
    ) -> tuple[Tensor, Named]:
        """Return the global weights and buffers, with the local tensors of each client's state."""
        buffers = {name: value.expand(len(states), *value.shape) for name, value in buffers.items()}
        if not self:
            return weights, buffers
        weights = weights.repeat(len(states), 1)
        buffers |= {name: buffers[name].clone() for name in self.buffers}
        for name, rows in self.local_tensors(weights, buffers).items():
            for row, state in zip(rows, states, strict=True):
                if name in state:
                    row.copy_(state[name], non_blocking=True)
        return weights, buffers

    def local_tensors(self, weights: Tensor, buffers: Named) -> Named:
        """Return views of the local tensors, under the names that they have in a client's state."""
        if not self:
            return {}
        tensors = self._layout.views(weights) | buffers
        return {_PREFIX + name: tensors[name] for name in self.parameters + self.buffers}

    def sent_buffers(self, buffers: Named) -> Named:
        return {name: buffer for name, buffer in buffers.items() if name not in self.buffers}

    def drop_local(self, vectors: Tensor) -> Tensor:
        return vectors[..., self._sent_indices(vectors.device)] if self.parameters else vectors

    def pad_local(self, vector: Tensor) -> Tensor:
        """Extend a vector of the sent parameters to all parameters, with zeros for local ones."""
        if not self.parameters:
            return vector
        zeros = vector.new_zeros(*vector.shape[:-1], self._layout.size)
        return zeros.index_copy_(-1, self._sent_indices(vector.device), vector)
