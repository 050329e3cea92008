"""Convert between a module's named parameters and one flat vector of weights."""

import torch
from torch import Tensor, nn


class Layout:
    """The position of each trainable parameter in the flat vector.

    Frozen parameters are left out, tied ones appear once, and each keeps its memory format.
    """

    def __init__(self, module: nn.Module) -> None:
        self.size = 0
        self._places: dict[str, tuple] = {}  # the shape, strides and offset of each parameter
        for name, parameter in module.named_parameters():
            if parameter.requires_grad:
                strides = torch.empty_like(parameter, device="meta").stride()
                self._places[name] = parameter.shape, strides, self.size
                self.size += parameter.numel()

    def __len__(self) -> int:
        return len(self._places)

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        """Split `flat`, [..., size], into a view for each parameter, keeping the leading axes."""
        lead_shape, lead_strides, base = flat.shape[:-1], flat.stride()[:-1], flat.storage_offset()
        return {
            name: flat.as_strided((*lead_shape, *shape), (*lead_strides, *strides), base + offset)
            for name, (shape, strides, offset) in self._places.items()
        }

    def flatten(self, named: dict[str, Tensor]) -> Tensor:
        flat = named[next(iter(self._places))].new_empty(self.size)
        for name, view in self.views(flat).items():
            view.copy_(named[name].detach())
        return flat
