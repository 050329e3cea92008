"""Find out which values an algorithm reads, since only those count as sent over the network."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from fedrun.contracts.part import Named


class ReadTracker(dict[str, Tensor]):
    """A dict of tensors that records in `read` the names whose values were looked up."""

    def __init__(self, values: Named) -> None:
        super().__init__(values)
        self.read: set[str] = set()

    def __getitem__(self, name: str) -> Tensor:
        self.read.add(name)
        return super().__getitem__(name)

    def __iter__(self) -> Iterator[str]:
        # Overriding this makes `**`, `|` and `copy` fetch each value through `__getitem__`.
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
