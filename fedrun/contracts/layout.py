"""Convert between a module's named parameters and one flat vector of weights."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from fedrun.errors import UsageError, did_you_mean


class Layout:
    """The position of each trainable parameter in the flat vector.

    Frozen parameters are left out, and tied ones appear once. Each keeps its memory format, so the
    order of the flat weights is not that of `torch.nn.utils.parameters_to_vector`.
    """

    def __init__(self, module: nn.Module, head: str = "", without: Collection[str] = ()) -> None:
        self.head = head  # the name of the last layer
        self.size = 0
        self._module = module
        self._places: dict[str, tuple] = {}  # the shape, strides and offset of each parameter
        for name, parameter in module.named_parameters():
            if parameter.requires_grad and name not in without:
                strides = torch.empty_like(parameter, device="meta").stride()
                self._places[name] = parameter.shape, strides, self.size
                self.size += parameter.numel()

    def __len__(self) -> int:
        return len(self._places)

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        """Split `flat`, [..., size], into a view for each parameter, keeping the leading axes."""
        if flat.shape[-1:] != (self.size,):
            raise UsageError(
                f"layout.views needs {self.size:,} values in the last axis, and got the shape "
                f"{list(flat.shape)}."
            )
        *lead_strides, step = flat.stride()
        return {
            name: flat.as_strided(
                (*flat.shape[:-1], *shape),
                (*lead_strides, *(strides if step == 1 else (step * each for each in strides))),
                flat.storage_offset() + step * offset,
            )
            for name, (shape, strides, offset) in self._places.items()
        }

    def flatten(self, named: Mapping[str, Tensor]) -> Tensor:
        """Undo `views`: join a tensor for each parameter into new flat weights, [..., size]."""
        if missing := [name for name in self._places if name not in named]:
            raise UsageError(f"layout.flatten needs every trained parameter, '{missing[0]}' too.")
        first_name, (first_shape, *_) = next(iter(self._places.items()))
        first = named[first_name]
        flat = first.new_empty(*first.shape[: first.ndim - len(first_shape)], self.size)
        for name, view in self.views(flat).items():
            view.copy_(named[name].detach())
        return flat

    def mask(self, *names: str) -> Tensor:
        """Return a vector that is true for the weights of these layers or parameters, [size]."""
        chosen = find_tensor_names(self._module, names, "layout.mask")
        device = next(self._module.parameters()).device
        mask = torch.zeros(self.size, dtype=torch.bool, device=device)
        for name, view in self.views(mask).items():
            if name in chosen:
                view.fill_(True)
        return mask


def find_tensor_names(module: nn.Module, prefixes: Collection[str], asked_by: str) -> set[str]:
    """Return the names of the tensors under these prefixes. Tied tensors get their first name."""
    unique = [*module.named_parameters(), *module.named_buffers()]
    first_names = {id(tensor): name for name, tensor in unique}
    tensors: dict[str, Tensor] = dict(module.named_parameters(remove_duplicate=False))
    tensors.update(module.named_buffers(remove_duplicate=False))
    names = set()
    for prefix in prefixes:
        matches = [name for name in tensors if not prefix or f"{name}.".startswith(f"{prefix}.")]
        if not matches:
            raise UsageError(
                f"{asked_by} names '{prefix}', but the model has no tensor, and no layer "
                f"with a tensor, of that name.{did_you_mean(prefix, tensors)}"
            )
        names |= {first_names[id(tensors[name])] for name in matches}
    return names
