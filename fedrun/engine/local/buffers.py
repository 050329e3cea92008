"""Send a module's buffers to the server as one vector of float64 changes, and apply the mean.

The server averages changes and not values, so a buffer that no client changed stays bit for bit.
"""

import torch
from torch import Tensor

from fedrun.contracts.part import Named


def flatten_changes(initial: Named, trained: Named) -> Tensor:
    """Return `trained − initial` as [clients, values]. Only `trained` has a client axis."""
    before = torch.cat([_as_float64(buffer).flatten() for buffer in initial.values()])
    after = torch.cat([_as_float64(rows[..., None]).flatten(1) for rows in trained.values()], 1)
    return (after - before).masked_fill_(after == before, 0)


def apply_changes(buffers: Named, changes: Tensor) -> Named:
    """Return new buffers with a flat vector of changes added. Each buffer keeps its dtype."""
    floats = {name: _as_float64(buffer) for name, buffer in buffers.items()}
    deltas = changes.split([values.numel() for values in floats.values()])
    result = {}
    for (name, old), delta in zip(buffers.items(), deltas, strict=True):
        delta = delta.view(floats[name].shape)
        new = floats[name] + delta
        if old.is_complex():
            result[name] = torch.view_as_complex(new).to(old.dtype)
        elif old.is_floating_point():
            result[name] = new.to(old.dtype)
        else:  # An unchanged integer is copied, because it may have more digits than float64.
            result[name] = torch.where(delta == 0, old, new.round().to(old.dtype))
    return result


def _as_float64(buffer: Tensor) -> Tensor:
    return (torch.view_as_real(buffer) if buffer.is_complex() else buffer).double().contiguous()
