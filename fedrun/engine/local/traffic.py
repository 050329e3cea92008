"""The bytes that a round would send, if the clients were real."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fedrun.contracts.part import Named
from fedrun.engine.state import State


class Watched(dict[str, Tensor]):
    """Notes which of its values are read. Only those need to travel."""

    def __init__(self, values: Named) -> None:
        super().__init__(values)
        self.read: set[str] = set()

    def __getitem__(self, name: str) -> Tensor:
        self.read.add(name)
        return super().__getitem__(name)

    def __iter__(self) -> Iterator[str]:
        """With a method of its own here, `**`, `|` and `copy` fetch values by `__getitem__`."""
        return super().__iter__()

    def get(self, name: str, default: Any = None) -> Any:
        self.read.add(name)
        return super().get(name, default)

    def items(self) -> Any:
        self.read.update(self)
        return super().items()

    def values(self) -> Any:
        self.read.update(self)
        return super().values()


@dataclass(frozen=True)
class Traffic:
    up: dict[str, float]  # from all clients, by the value's name
    down: float

    def added_to(self, state: State, unused: Collection[str]) -> tuple[float, float]:
        """The totals after the state's round. The server had no use for the `unused`."""
        up = sum(size for name, size in self.up.items() if name not in unused)
        # The first release kept no totals, and its rounds were all alike.
        before = state.traffic or (up * (state.round - 1), self.down * (state.round - 1))
        return before[0] + up, before[1] + self.down
