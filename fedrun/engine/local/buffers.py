"""A module's buffers on their way to the server, as one vector of float64 changes.

Changes are averaged and not values, so that a buffer which no client touched keeps its every bit.
"""

import torch
from torch import Tensor

from fedrun.contracts.part import Named


def change(first: Named, trained: Named) -> Tensor:
    """[clients, values], from buffers that have a leading client axis once `trained`."""
    before = torch.cat([_reals(own).flatten() for own in first.values()])
    after = torch.cat([_reals(own[..., None]).flatten(1) for own in trained.values()], dim=1)
    return (after - before).masked_fill_(after == before, 0)


def changed(buffers: Named, change: Tensor) -> Named:
    reals = {name: _reals(own) for name, own in buffers.items()}
    steps = change.split([own.numel() for own in reals.values()])
    result = {}
    for (name, old), step in zip(buffers.items(), steps, strict=True):
        step = step.view(reals[name].shape)
        new = reals[name] + step
        if old.is_complex():
            result[name] = torch.view_as_complex(new).to(old.dtype)
        elif old.is_floating_point():
            result[name] = new.to(old.dtype)
        else:  # Large whole numbers have more digits than float64.
            result[name] = torch.where(step == 0, old, new.round().to(old.dtype))
    return result


def _reals(buffer: Tensor) -> Tensor:
    real = torch.view_as_real(buffer) if buffer.is_complex() else buffer
    return real.double().contiguous()
