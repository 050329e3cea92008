"""Everything that a run carries from one round to the next."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fedrun.config.schema import Settings
from fedrun.contracts.layout import Layout
from fedrun.contracts.part import Named
from fedrun.engine.machine.spill import StoreTensor, store_in_memory


@dataclass(frozen=True)
class State:
    """A run's state after a round. It is never changed, so it can be saved at any moment."""

    round: int
    weights: Tensor
    buffers: Named
    optimizer: Named = field(default_factory=dict)
    server: Named = field(default_factory=dict)  # the algorithm's state on the server
    clients: dict[int, Named] = field(default_factory=dict)  # by client id, in host memory
    parts: dict[str, Named] = field(default_factory=dict)  # other parts' states, by group
    past: dict[int, "State"] = field(default_factory=dict)  # what stale clients start from
    records: dict[str, tuple[int, float]] = field(default_factory=dict)  # by tag: best round, value
    best: "State | None" = None  # the global model of the best validation round
    has_stopped: bool = False  # whether a rule of `stop` has ended the run
    traffic: tuple[float, float] | None = None  # the bytes sent up and down so far
    scored: Tensor | None = None  # the global model's weights, if the algorithm sets them apart

    @property
    def model_weights(self) -> Tensor:
        """The weights that are scored and saved as the global model."""
        return self.weights if self.scored is None else self.scored

    def is_last(self, settings: Settings) -> bool:
        return self.has_stopped or self.round == settings.rounds

    def to_checkpoint(self, layout: Layout) -> dict[str, Any]:
        """Return plain values to save. Vectors are split by parameter, to load in any layout."""
        store = partial(_split_by_parameter, layout)
        return {
            "round": self.round,
            "weights": store(self.weights),
            "buffers": _map_values(Tensor.cpu, self.buffers),
            "optimizer": _map_values(store, self.optimizer),
            "server": _map_values(store, self.server),
            "clients": {i: self.client_to_checkpoint(layout, i) for i in self.clients},
            "parts": _map_values(partial(_map_values, store), self.parts),
            "past": {round: state.to_checkpoint(layout) for round, state in self.past.items()},
            "records": self.records,
            "best": self.best.to_checkpoint(layout) if self.best else None,
            "has_stopped": self.has_stopped,
            "traffic": self.traffic,
            "scored": None if self.scored is None else store(self.scored),
        }

    def client_to_checkpoint(self, layout: Layout, client: int) -> dict[str, Any]:
        return _map_values(partial(_split_by_parameter, layout), self.clients[client])

    @staticmethod
    def from_checkpoint(
        saved: dict[str, Any],
        layout: Layout,
        device: torch.device,
        dtype: torch.dtype,
        store_tensor: StoreTensor = store_in_memory,
    ) -> "State":
        saved_dtype = next(iter(saved["weights"].values())).dtype

        def on_host(value: Any) -> Tensor:
            value = layout.flatten(value) if isinstance(value, dict) else value
            # A branch may change the precision. That applies only to tensors of θ's dtype.
            return value.to(dtype) if value.dtype == saved_dtype else value

        def restore(value: Any) -> Tensor:
            return on_host(value).to(device)

        def restore_for_client(value: Any) -> Tensor:
            # This must be a copy, since the value maps a file that a later checkpoint deletes.
            return store_tensor(on_host(value))

        nested = partial(State.from_checkpoint, layout=layout, device=device, dtype=dtype)
        return State(
            round=saved["round"],
            weights=restore(saved["weights"]),
            buffers=_map_values(restore, saved["buffers"]),
            optimizer=_map_values(restore, saved["optimizer"]),
            server=_map_values(restore, saved["server"]),
            clients=_map_values(partial(_map_values, restore_for_client), saved["clients"]),
            parts=_map_values(partial(_map_values, restore), saved["parts"]),
            past=_map_values(nested, saved["past"]),
            records=saved["records"],
            best=nested(saved["best"]) if saved["best"] else None,
            has_stopped=saved["has_stopped"],
            traffic=saved["traffic"],
            scored=restore(saved["scored"]) if saved.get("scored") else None,  # `best` may lack it.
        )


def _split_by_parameter(layout: Layout, value: Tensor) -> Any:
    value = value.detach().cpu().contiguous()
    if value.shape != (layout.size,):
        return value
    # The views are cloned, because pickle would write the whole vector for each of them.
    return _map_values(Tensor.clone, layout.views(value))


def clone_tensors(named: Named) -> Named:
    return _map_values(Tensor.clone, named)


def _map_values(function: Callable[[Any], Any], named: Mapping[Any, Any]) -> dict[Any, Any]:
    return {name: function(value) for name, value in named.items()}
