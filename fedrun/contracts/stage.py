"""What happens to an update between a client and the server's step.

An update holds all that the algorithm returned, less its tags, and the change in the model's
buffers as "model.buffers". Parameters that stay with the client are not in it.
"""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from fedrun.contracts.part import Named, StatefulPart
from fedrun.contracts.server import Server, normal

BUFFERS = "model.buffers"


@dataclass
class Sender:
    """One client, as a stage sees it."""

    id: int
    round: int
    size: int  # its number of examples
    state: Named  # what it keeps for this stage; changes in `send` are kept
    server_state: Named  # this stage's, as the round began; read only
    rng: np.random.Generator  # keyed by round and client
    bytes: dict[str, float] = field(default_factory=dict)  # of values that travel compressed

    def noise(self, like: Tensor) -> Tensor:
        """Fresh standard normal draws from `rng`."""
        return normal(self.rng, like)


class Stage(StatefulPart):
    """Left as it is, it changes nothing. A hook that is not overridden costs nothing."""

    acts_on_empty_rounds: ClassVar[bool] = False
    """Whether `adjust` and the server's step run, on a zero delta, when no update has arrived."""

    hides_cohort: ClassVar[bool] = False
    """Whether the result of `adjust` is all that the server's step may know of the clients. It then
    gets the expected cohort in place of the real one, and no other stage may act on the server.
    The data is then prepared without learning from the clients' rows."""

    def check_start(self, update: Named, server: Server) -> None:
        """Raise `UsageError` before any training, given a sample of what the algorithm sends.

        `server` has the round and the state that the run starts from, and a cohort of the usual
        size.
        """

    def describe(self, server: Server) -> dict[str, Any]:
        """Facts for GROUP.json in the run's folder. A "summary" goes into the header too."""
        return {}

    def relabel(self, targets: Tensor, client: Sender) -> Tensor:
        """The targets that one client trains on, [rows, outputs]."""
        return targets

    def send(self, update: Named, client: Sender) -> Named:
        """What one client sends, with no client axis. A name with a slash is logged as a tag."""
        return update

    def gather(self, updates: Named, server: Server) -> Named:
        """See and change all updates at once. They have a row for each of `server.ids`."""
        return updates

    def aggregate(self, updates: Named, server: Server) -> Named:
        """Join the updates' rows into one. Only the stage in the group `aggregate` is asked."""
        return {
            name: torch.tensordot(server.shares.to(rows), rows, 1) for name, rows in updates.items()
        }

    def adjust(self, mean: Named, server: Server) -> Named:
        """Change the joined update, before the algorithm's server step."""
        return mean
