"""The contract of a stage, which changes updates on their way from the clients to the server.

An update is the dict that the algorithm's `client_update` returned, without the logged metrics and
the parameters that stay on the client. The change in the model's buffers is in "model.buffers".
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
from torch import Tensor

from fedrun.contracts.part import Named, StatefulPart
from fedrun.contracts.server import Server, normal_like
from fedrun.support.trees import Tree

BUFFERS = "model.buffers"


@dataclass
class Sender:
    """One client, as a stage sees it."""

    id: int
    round: int
    size: int  # the client's number of training examples
    state: Named  # the client's lasting tensors for this stage; changes made in `send` are saved
    server_state: Named  # this stage's `Server.state` at the start of the round; read only
    rng: np.random.Generator  # seeded by round and client
    bytes: dict[str, float] = field(default_factory=dict)  # the size of each compressed tensor

    def noise(self, like: Tensor) -> Tensor:
        """Return new standard normal noise from `rng`, shaped like `like`."""
        return normal_like(self.rng, like)


class PrivateStep(Protocol):
    """One step of some clients, on batches that each of their rows has joined by chance."""

    def sum_gradients(self, weigh: Callable[[Tensor], Tensor]) -> Tensor:
        """Return the weighted sum of the examples' gradients, [clients, parameters].

        `weigh` maps a tensor of the gradients' norms to their weights, element by element.
        """

    def noise(self) -> Tensor:
        """Return new standard normal noise, [clients, parameters], seeded by round and client."""


@dataclass(frozen=True)
class ChangedSplit:
    """A changed copy of the test split, which is only ever scored."""

    change: Callable[[Tree, Tree], tuple[Tree, Tree]]  # as `change_batch`, but it may drop rows
    metrics: Mapping[str, str] | None = None  # the metrics to log, each with a new name; else all


class Stage(StatefulPart):
    """The base class of all stages. A method that is not overridden has no effect and no cost."""

    acts_on_empty_rounds: ClassVar[bool] = False
    """Set this to run `adjust` and the server's step, on a zero delta, when no update arrives."""

    hides_cohort: ClassVar[bool] = False
    """Set this for privacy: the server's step then learns only the result of `adjust`, and sees the
    expected cohort instead of the real one. No other stage may act on the server, and the data's
    preparation is not fitted on the clients' rows."""

    def check_start(self, update: Named, server: Server) -> None:
        """Raise `UsageError` if this stage cannot work. This is called before any training.

        `update` is a sample of what the algorithm sends. `server` has the round and the state
        that the run starts from, and a cohort of the intended size.
        """

    def describe(self, server: Server) -> dict[str, Any]:
        """Return facts to save as GROUP.json, such as privacy.json. The header shows "summary"."""
        return {}

    def relabel(self, targets: Tensor, client: Sender) -> Tensor:
        """Return the targets that one client trains on, [rows, outputs], given its true ones."""
        return targets

    def private_gradient(self, step: PrivateStep) -> Tensor:
        """Return the sum of a step's gradients in a form that protects each example.

        Defining this makes each row join each step by chance, and refuses every other use of the
        rows. fedrun divides the result by the expected size of a batch.
        """
        return step.sum_gradients(torch.ones_like)

    def send(self, update: Named, client: Sender) -> Named:
        """Return what one client sends, with no client axis. Names with a slash are only logged."""
        return update

    def gather(self, updates: Named, server: Server) -> Named:
        """Return all updates, changed as needed. Each tensor has a row per id in `server.ids`."""
        return updates

    def aggregate(self, updates: Named, server: Server) -> Named:
        """Reduce each tensor from [clients, ...] to [...]. Only the `aggregate` stage does this."""
        shares = server.shares
        return {name: torch.tensordot(shares.to(rows), rows, 1) for name, rows in updates.items()}

    def adjust(self, mean: Named, server: Server) -> Named:
        """Return the aggregated update, changed as needed, for the algorithm's server step."""
        return mean

    def record_round(self, server: Server) -> None:
        """Update `server.state` and `server.log` after each round, without seeing any update."""

    def changed_splits(self) -> dict[str, ChangedSplit]:
        """Return changed copies of the test split, by name. Their scores are logged as NAME/...."""
        return {}
