"""All that a run carries from one round to the next."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fedrun.engine.network.layout import Layout

Named = dict[str, Tensor]


@dataclass(frozen=True)
class State:
    """A round makes a new one, so the last whole round can be saved at any moment."""

    round: int
    weights: Tensor
    buffers: Named
    optimizer: Named = field(default_factory=dict)
    server: Named = field(default_factory=dict)
    clients: dict[int, Named] = field(default_factory=dict)  # always in host memory

    def stored(self, layout: Layout) -> dict[str, Any]:
        """Plain values. Vectors are split by parameter name, so the flat order may change."""

        def store(value: Tensor) -> Any:
            value = value.detach().cpu().contiguous()
            if value.shape != (layout.size,):
                return value
            # Copies, because pickle would write the whole vector once for each view of it.
            return _each(Tensor.clone, layout.views(value))

        plain = {name: _each(store, getattr(self, name)) for name in ("optimizer", "server")}
        return plain | {
            "round": self.round,
            "weights": store(self.weights),
            "buffers": _each(Tensor.cpu, self.buffers),
            "clients": {client: _each(store, own) for client, own in self.clients.items()},
        }

    @staticmethod
    def restored(
        plain: dict[str, Any], layout: Layout, device: torch.device, dtype: torch.dtype
    ) -> "State":
        def on_host(value: Any) -> Tensor:
            return layout.flatten(value).to(dtype) if isinstance(value, dict) else value

        def restore(value: Any) -> Tensor:
            return on_host(value).to(device)

        def restore_buffer(value: Tensor) -> Tensor:
            return value.to(device, dtype if value.is_floating_point() else value.dtype)

        return State(
            plain["round"],
            restore(plain["weights"]),
            _each(restore_buffer, plain["buffers"]),
            _each(restore, plain["optimizer"]),
            _each(restore, plain["server"]),
            {client: _each(on_host, own) for client, own in plain["clients"].items()},
        )


def _each(function: Callable[[Any], Any], named: dict[str, Any]) -> dict[str, Any]:
    return {name: function(value) for name, value in named.items()}
