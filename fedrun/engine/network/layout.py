"""Where each trainable tensor lies in the flat vector."""

import torch
from torch import Tensor, nn


class Layout:
    """Frozen tensors have no place in it, tied ones have one, and each keeps its memory format."""

    def __init__(self, module: nn.Module) -> None:
        self.size = 0
        self._places: dict[str, tuple[torch.Size, tuple[int, ...], int]] = {}
        for name, parameter in module.named_parameters():
            if parameter.requires_grad:
                strides = torch.empty_like(parameter, device="meta").stride()
                self._places[name] = parameter.shape, strides, self.size
                self.size += parameter.numel()

    def __len__(self) -> int:
        """The number of tensors."""
        return len(self._places)

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        """The tensors inside `flat`, [..., size], each with the same leading axes."""
        lead, steps, base = flat.shape[:-1], flat.stride()[:-1], flat.storage_offset()
        return {
            name: flat.as_strided((*lead, *shape), (*steps, *strides), base + offset)
            for name, (shape, strides, offset) in self._places.items()
        }

    def flatten(self, named: dict[str, Tensor]) -> Tensor:
        flat = named[next(iter(self._places))].new_empty(self.size)
        for name, view in self.views(flat).items():
            view.copy_(named[name].detach())
        return flat
