"""What all parts share."""

from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from fedrun.config.schema import Settings

Named = dict[str, Tensor]


class Part:
    """Keep nothing that changes on `self`: it is not checkpointed, nor shared between workers."""

    metric_directions: ClassVar[dict[str, Literal["lower", "higher"]]] = {}
    """Which way is better, for each tag or metric that this part adds."""

    def depends_on(self) -> tuple[str, ...]:
        """Which of "rounds" and "algo" this part's work depends on, through `settings`.

        A run that depends on `rounds` cannot be extended, and a sweep shares no rounds between
        jobs that differ in either. A part whose constructor takes `settings` is taken to depend on
        both, unless its own package defines this method for it.
        """
        return ()

    def check(self, settings: Settings) -> list[str]:
        """Raise `UsageError` for settings that cannot work, and return warnings."""
        return []

    def memory_needed(self, settings: Settings, start: Tensor, cohort: int) -> dict[str, float]:
        """The bytes that this part holds besides its state, by a phrase that says what they are.

        `start` is the flat weights. A run for which they cannot fit is refused before it starts.
        """
        return {}


class StatefulPart(Part):
    """A part for which the clients and the server keep tensors from round to round."""

    client_state: ClassVar[tuple[str, ...]] = ()
    """Names of vectors that each client keeps, starting at zero."""

    server_state: ClassVar[tuple[str, ...]] = ()
    """Names of vectors that the server keeps, starting at zero."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for kind in ("client_state", "server_state"):
            if isinstance(name := vars(cls).get(kind), str):  # ("name") without its comma
                setattr(cls, kind, (name,))

    def first_client_state(self, start: Tensor) -> Named:
        """One client's state, of any shapes, when it first trains from the weights `start`."""
        return {name: torch.zeros_like(start) for name in self.client_state}

    def first_server_state(self, start: Tensor) -> Named:
        """The server's state, of any shapes, given the weights that the run starts from."""
        return {name: torch.zeros_like(start) for name in self.server_state}
