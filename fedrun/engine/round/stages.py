"""Taking updates through the stages, in their order."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedrun.config.schema import Settings
from fedrun.contracts.part import Named
from fedrun.contracts.server import Server
from fedrun.contracts.stage import Sender, Stage
from fedrun.engine import checks
from fedrun.engine.local.batches import Work
from fedrun.engine.machine.spill import StoreTensor
from fedrun.engine.round.draw import DrawnCohort
from fedrun.engine.round.server import server_for
from fedrun.engine.state import State, cloned
from fedrun.errors import UsageError
from fedrun.parts.hooks import overrides, unknown_hooks
from fedrun.parts.usercode import seed_own_code
from fedrun.support import seeds


class Stages:
    """By group. Those that change nothing are left out."""

    def __init__(self, stages: dict[str, Stage]) -> None:
        self.by_group = {group: own for group, own in stages.items() if type(own) is not Stage}
        self.relabelling, self.sending = self._having("relabel"), self._having("send")
        self.gathering, self.adjusting = self._having("gather"), self._having("adjust")
        aggregating = self._having("aggregate")
        if misplaced := [group for group in aggregating if group != "aggregate"]:
            raise UsageError(
                f"The stage in {misplaced[0]}= defines aggregate, which only the last stage may. "
                "Choose it with aggregate= instead."
            )
        acting = {*self.relabelling, *self.sending, *self.gathering, *self.adjusting, *aggregating}
        for group in self.by_group.keys() - acting:
            if strangers := unknown_hooks(self.by_group[group], Stage):
                raise UsageError(strangers[0])  # Nothing is left of the stage.
        self.hiding = [group for group, own in self.by_group.items() if own.hides_cohort]
        on_server = [
            own
            for own in [*self.gathering, *aggregating, *self.adjusting]
            if own not in self.hiding
        ]
        if self.hiding and on_server:
            raise UsageError(
                f"{self.hiding[0]}= bounds what one client can change. The stage in "
                f"{on_server[0]}= acts on several clients' updates, through which one could "
                "change more. Drop either."
            )
        self.aggregates = bool(aggregating)
        self.need_all_rows = bool(self.gathering or aggregating)
        self.act_on_empty_rounds = any(own.acts_on_empty_rounds for own in stages.values())
        # Stages up to the first that gathers get a client's update where it trained.
        groups = list(self.by_group)
        split = groups.index(self.gathering[0]) + 1 if self.gathering else len(groups)
        self.early, self.late = groups[:split], groups[split:]

    def _having(self, hook: str) -> list[str]:
        return [group for group, own in self.by_group.items() if overrides(own, Stage, hook)]


class Pipeline:
    """The stages in one round. `start` is θ, less the parameters that stay with the clients."""

    def __init__(
        self,
        settings: Settings,
        stages: Stages,
        state: State,
        *,
        start: Tensor,
        members: DrawnCohort,
        sizes: np.ndarray,
        keep: StoreTensor,
    ) -> None:
        self._settings, self.stages, self._state = settings, stages, state
        self._start, self._members, self._sizes, self._keep = start, members, sizes, keep
        self.servers: dict[str, Server] = {
            group: server_for(group, settings, members, start, state.parts[group])
            for group in stages.by_group
        }
        self.client_states: dict[int, Named] = {}  # the new ones, of clients that this rank saw
        self.tags: Named = {}  # that `send` has logged for those clients, weighted and summed

    def relabel(self, targets: Tensor, work: Work) -> Tensor:
        for group in self.stages.relabelling:
            relabelled = []
            for client, own in zip(work.ids, targets.split(work.sizes.tolist()), strict=True):
                new, _ = self._on_client(group, "relabel", own.clone(), client)
                if getattr(new, "shape", None) != own.shape:
                    hook = self._name(group, "relabel")
                    raise UsageError(f"{hook} must return targets of the same shape.")
                relabelled.append(new.to(own.dtype))
            targets = torch.cat(relabelled)
        return targets

    def send(
        self, groups: Sequence[str], update: Named, client: int, sizes: dict[str, float]
    ) -> Named:
        """One client's update after those of these stages that act on it. They update `sizes`."""
        for group in [group for group in groups if group in self.stages.sending]:
            sent, sender = self._on_client(group, "send", cloned(update), client)
            sizes |= sender.bytes
            self._check(sent, update, (), self._name(group, "send"))
            for name, value in sender.state.items():
                kept = self.client_states.setdefault(client, {})
                kept[f"{group}/{name}"] = self._keep(value)
            update, tags = self._apart_from_tags(sent)
            [share] = self._members.shares[self._members.places([client])]
            for name, value in tags.items():
                self.tags[name] = self.tags.get(name, 0) + share * value.double().reshape(())
        return update

    def gathered(self, updates: Named) -> Named:
        """All clients' updates, after the stages from the first that gathers on."""
        ids = self._members.ids.tolist()
        for group in [*self.stages.gathering[:1], *self.stages.late]:
            if group in self.stages.late and group in self.stages.sending:
                given, updates = updates, {}
                for row, client in enumerate(ids):
                    sent = self.send([group], {k: v[row] for k, v in given.items()}, client, {})
                    place_row(updates, sent, row, len(ids))
            if group in self.stages.gathering:
                updates = self._on_server(group, "gather", updates, (len(ids),))
        return updates

    def aggregated(self, updates: Named) -> Named:
        return self._on_server("aggregate", "aggregate", updates)

    def adjusted(self, mean: Named) -> Named:
        for group in self.stages.adjusting:
            mean = self._on_server(group, "adjust", mean)
        return mean

    def _on_client(self, group: str, hook: str, given: Any, client: int) -> tuple[Any, Sender]:
        """The hook's result, and the client after it."""
        stage, round, name = (
            self.stages.by_group[group],
            self._members.round,
            self._name(group, hook),
        )
        kept = self._state.clients.get(client, {})
        seed_own_code(self._settings, f"{group} state", 0, client)
        first = stage.first_client_state(self._start)
        sender = Sender(
            id=client,
            round=round,
            size=int(self._sizes[client]),
            state={k: kept.get(f"{group}/{k}", v).to(v, copy=True) for k, v in first.items()},
            server_state=self._state.parts[group],
            rng=seeds.generator(self._settings.seed, f"{group} {hook}", round, client),
        )
        seed_own_code(self._settings, f"{group} {hook}", round, client)
        complaint = f"{name} changed client.server_state in place."
        with checks.read_only(sender.server_state.values(), complaint):
            result = getattr(stage, hook)(given, sender)
        checks.check_client_state(sender.state, checks.shapes(first), "client.state")
        return result, sender

    def _on_server(self, group: str, hook: str, given: Named, rows: tuple[int, ...] = ()) -> Named:
        server, name = self.servers[group], self._name(group, hook)
        seed_own_code(self._settings, f"{group} {hook}", server.round)
        shares = server.shares
        complaint = f"{name} changed server.start or server.shares, which are read only."
        with checks.read_only([server.start, shares], complaint):
            result = getattr(self.stages.by_group[group], hook)(dict(given), server)
        if server.shares is not shares:
            raise UsageError(complaint)
        checks.check_lasting(server.state, "server.state")
        server.state = cloned(server.state)  # Later parts may change the result in place.
        self._check(result, given, rows, name)
        result, tags = self._apart_from_tags(result)
        server.log |= tags
        return result

    def _check(self, result: Named, given: Named, rows: tuple[int, ...], hook: str) -> None:
        checks.check_delta(result, (*rows, len(self._start)), hook)
        if lost := given.keys() - result.keys():
            raise UsageError(f"{hook} must pass on all that it is given, '{min(lost)}' too.")

    def _apart_from_tags(self, values: Mapping[str, Tensor | float]) -> tuple[Named, Named]:
        update: Named = {}
        tags: Named = {}
        for name, value in values.items():
            is_float = isinstance(value, Tensor) and value.is_floating_point()
            dtype = None if is_float else self._start.dtype
            place = tags if "/" in name else update
            place[name] = torch.as_tensor(value, dtype=dtype, device=self._start.device)
        return update, tags

    def _name(self, group: str, hook: str) -> str:
        return f"{type(self.stages.by_group[group]).__name__}.{hook}"


def place_row(rows: Named, update: Named, place: int, count: int) -> None:
    """Put one client's values among `count` rows, which are zero until they are given."""
    for name, value in update.items():
        if name not in rows:
            rows[name] = value.new_zeros(count, *value.shape)
        rows[name][place] = value
