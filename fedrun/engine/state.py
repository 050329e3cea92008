"""All that a run carries from one round to the next."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fedrun.config.schema import Settings
from fedrun.contracts.part import Named
from fedrun.engine.machine.spill import StoreTensor, in_memory
from fedrun.engine.network.layout import Layout


@dataclass(frozen=True)
class State:
    """A round makes a new one, so the last whole round can be saved at any moment."""

    round: int
    weights: Tensor
    buffers: Named
    optimizer: Named = field(default_factory=dict)
    server: Named = field(default_factory=dict)  # the algorithm's
    clients: dict[int, Named] = field(default_factory=dict)  # always in host memory
    parts: dict[str, Named] = field(default_factory=dict)  # the server's for other parts, by group
    past: dict[int, "State"] = field(default_factory=dict)  # what pending rounds sent to clients
    records: dict[str, tuple[int, float]] = field(default_factory=dict)  # best round and value
    best: "State | None" = None  # the global model of the best validation round
    has_stopped: bool = False  # early
    traffic: tuple[float, float] | None = None  # bytes so far, up and down

    def is_last(self, settings: Settings) -> bool:
        return self.has_stopped or self.round == settings.rounds

    def stored(self, layout: Layout) -> dict[str, Any]:
        """Plain values. Vectors are split by parameter name, so the flat order may change."""
        store = partial(_stored, layout)
        return {
            "round": self.round,
            "weights": store(self.weights),
            "buffers": _each(Tensor.cpu, self.buffers),
            "optimizer": _each(store, self.optimizer),
            "server": _each(store, self.server),
            "clients": {client: self.stored_client(layout, client) for client in self.clients},
            "parts": _each(partial(_each, store), self.parts),
            "past": {round: state.stored(layout) for round, state in self.past.items()},
            "records": self.records,
            "best": self.best and self.best.stored(layout),
            "has_stopped": self.has_stopped,
            "traffic": self.traffic,
        }

    def stored_client(self, layout: Layout, client: int) -> dict[str, Any]:
        return _each(partial(_stored, layout), self.clients[client])

    @staticmethod
    def restored(
        plain: dict[str, Any],
        layout: Layout,
        device: torch.device,
        dtype: torch.dtype,
        keep: StoreTensor = in_memory,
    ) -> "State":
        stored_type = next(iter(plain["weights"].values())).dtype

        def on_host(value: Any) -> Tensor:
            value = layout.flatten(value) if isinstance(value, dict) else value
            # A branch may change the precision. What had a type of its own keeps it.
            return value.to(dtype) if value.dtype == stored_type else value

        def restore(value: Any) -> Tensor:
            return on_host(value).to(device)

        def of_client(value: Any) -> Tensor:
            """A copy, since the stored one maps a file that a later checkpoint deletes."""
            return keep(on_host(value))

        def nested(own: dict[str, Any]) -> State:
            return State.restored(own, layout, device, dtype)

        return State(
            round=plain["round"],
            weights=restore(plain["weights"]),
            buffers=_each(restore, plain["buffers"]),
            optimizer=_each(restore, plain.get("optimizer", {})),
            server=_each(restore, plain.get("server", {})),
            clients=_each(partial(_each, of_client), plain.get("clients", {})),
            parts=_each(partial(_each, restore), plain.get("parts", {})),
            past=_each(nested, plain.get("past", {})),
            records=plain.get("records", {}),
            best=nested(plain["best"]) if plain.get("best") else None,
            has_stopped=plain.get("has_stopped", False),
            traffic=plain.get("traffic"),
        )


def _stored(layout: Layout, value: Tensor) -> Any:
    value = value.detach().cpu().contiguous()
    if value.shape != (layout.size,):
        return value
    # Copies, because pickle would write the whole vector once for each view of it.
    return _each(Tensor.clone, layout.views(value))


def cloned(named: Named) -> Named:
    return _each(Tensor.clone, named)


def _each(function: Callable[[Any], Any], named: Mapping[Any, Any]) -> dict[Any, Any]:
    return {name: function(value) for name, value in named.items()}
