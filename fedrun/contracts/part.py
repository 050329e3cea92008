"""The base classes of parts: algorithms, stages, participations, tasks and loggers."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from fedrun.config.schema import Settings
from fedrun.support.trees import Tree

Named = dict[str, Tensor]  # tensors by name


@dataclass(frozen=True)
class RawBatch:
    """One client's training batch, before the model sees it. Its tensors may be changed."""

    inputs: Tree  # Images are cropped, but not yet standardised: [rows, C, H, W], from 0 to 1.
    targets: Tree  # as the task takes them
    rows: np.ndarray  # each row's number among the client's rows
    client: int
    round: int
    rng: np.random.Generator  # seeded by round and client


class Part:
    """A replaceable piece of a run.

    Do not store changing values on `self`, which is neither checkpointed nor shared by workers.
    """

    metric_directions: ClassVar[dict[str, Literal["lower", "higher"]]] = {}
    """Say whether lower or higher is better, for each metric that this part adds."""

    def depends_on(self) -> tuple[str, ...]:
        """Return which of the settings "rounds" and "algo" affect this part's results.

        A run that depends on `rounds` cannot be extended, and a sweep shares no rounds between
        jobs that differ in a returned setting. If your constructor takes `settings` and your code
        does not define this method, fedrun assumes that the part depends on both.
        """
        return ()

    def check(self, settings: Settings) -> list[str]:
        """Raise `UsageError` for settings that cannot work, and return a list of warnings."""
        return []

    def memory_needed(self, settings: Settings, start: Tensor, cohort: int) -> dict[str, float]:
        """Return the memory that this part needs besides its state, as {description: bytes}.

        `start` is the initial weights, [parameters], and `cohort` the number of clients per round.
        A run that would not fit in memory is refused before it starts.
        """
        return {}


class StatefulPart(Part):
    """A part for which the clients and the server keep tensors from round to round."""

    # List the names of the vectors, [parameters], that are kept. They start at zero.
    client_state: ClassVar[tuple[str, ...]] = ()  # kept by each client
    server_state: ClassVar[tuple[str, ...]] = ()  # kept by the server

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for kind in ("client_state", "server_state"):
            names = vars(cls).get(kind)
            if isinstance(names, str):  # The author wrote ("name") and forgot the comma.
                setattr(cls, kind, (names,))

    def first_client_state(self, start: Tensor) -> Named:
        """Return one client's initial state, of any shapes. `start` is θ when it first trains."""
        return {name: torch.zeros_like(start) for name in self.client_state}

    def first_server_state(self, start: Tensor) -> Named:
        """Return the server's initial state, of any shapes. `start` is the run's first θ."""
        return {name: torch.zeros_like(start) for name in self.server_state}

    def change_batch(self, batch: RawBatch) -> tuple[Tree, Tree]:
        """Return the inputs and targets that a client trains on, in the shapes of the batch's."""
        return batch.inputs, batch.targets
