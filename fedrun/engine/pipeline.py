"""Taking updates through the stages, in their order."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fedrun.config.schema import Settings
from fedrun.contracts.part import Named
from fedrun.contracts.server import Server
from fedrun.contracts.stage import Sender, Stage
from fedrun.engine import checks
from fedrun.engine.local.batches import Work
from fedrun.engine.members import Members
from fedrun.engine.server import server_for
from fedrun.engine.state import State
from fedrun.errors import UsageError
from fedrun.parts.hooks import overrides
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
        members: Members,
        sizes: np.ndarray,
    ) -> None:
        self._settings, self.stages, self._state = settings, stages, state
        self._start, self._members, self._sizes = start, members, sizes
        self.servers: dict[str, Server] = {
            group: server_for(group, settings, members, start, state.parts[group])
            for group in stages.by_group
        }
        self.client_states: dict[int, Named] = {}  # the new ones, of clients that this rank saw

    def relabel(self, targets: Tensor, work: Work) -> Tensor:
        for group in self.stages.relabelling:
            stage, relabelled = self.stages.by_group[group], []
            for client, own in zip(work.ids, targets.split(work.sizes.tolist()), strict=True):
                new = stage.relabel(own.clone(), self._sender(group, "relabel", client))
                if getattr(new, "shape", None) != own.shape:
                    raise UsageError(f"{group}'s relabel must return targets of the same shape.")
                relabelled.append(new.to(own.dtype))
            targets = torch.cat(relabelled)
        return targets

    def send(self, groups: Sequence[str], update: Named, client: int) -> tuple[Named, Named]:
        """One client's update after these stages, and the tags that they log for it."""
        tags: Named = {}
        for group in filter(self.stages.sending.__contains__, groups):
            sender = self._sender(group, "send", client)
            declared = checks.shapes(sender.state)
            complaint = f"{group}'s send changed client.server_state in place."
            with checks.read_only(sender.server_state.values(), complaint):
                sent = self.stages.by_group[group].send(dict(update), sender)
            checks.check_client_state(sender.state, declared, "client.state")
            self._check(sent, update, (), f"{group}'s send")
            for name, value in sender.state.items():
                kept = self.client_states.setdefault(client, {})
                kept[f"{group}/{name}"] = value.to("cpu", copy=True)
            values = {name: self._as_floats(own) for name, own in sent.items()}
            tags |= {name: value.reshape(1) for name, value in values.items() if "/" in name}
            update = {name: value for name, value in values.items() if "/" not in name}
        return update, tags

    def gathered(self, updates: Named) -> tuple[Named, Named]:
        """All clients' updates, and tags, after the stages from the first that gathers on."""
        tags: Named = {}
        for group in [*self.stages.gathering[:1], *self.stages.late]:
            if group in self.stages.late and group in self.stages.sending:
                sent = [
                    self.send([group], {name: rows[row] for name, rows in updates.items()}, client)
                    for row, client in enumerate(self._members.ids.tolist())
                ]
                updates, own_tags = (_stacked(values) for values in zip(*sent, strict=True))
                tags |= own_tags
            if group in self.stages.gathering:
                updates = self._on_server(group, "gather", updates, (len(self._members.ids),))
        return updates, tags

    def aggregated(self, updates: Named) -> Named:
        return self._on_server("aggregate", "aggregate", updates)

    def adjusted(self, mean: Named) -> Named:
        for group in self.stages.adjusting:
            mean = self._on_server(group, "adjust", mean)
        return mean

    def _on_server(self, group: str, hook: str, given: Named, rows: tuple[int, ...] = ()) -> Named:
        server = self.servers[group]
        seed_own_code(self._settings, f"{group} {hook}", server.round)
        with checks.read_only([server.start], f"{group}'s {hook} changed server.start in place."):
            result = getattr(self.stages.by_group[group], hook)(dict(given), server)
        checks.check_lasting(server.state, "server.state")
        self._check(result, given, rows, f"{group}'s {hook}")
        return result

    def _check(self, result: Named, given: Named, rows: tuple[int, ...], hook: str) -> None:
        checks.check_delta(result, (*rows, len(self._start)), hook)
        if lost := given.keys() - result.keys():
            raise UsageError(f"{hook} must pass on all that it is given, '{min(lost)}' too.")

    def _as_floats(self, value: Tensor | float) -> Tensor:
        if isinstance(value, Tensor) and value.is_floating_point():
            return value.to(self._start.device)
        return torch.as_tensor(value, dtype=self._start.dtype, device=self._start.device)

    def _sender(self, group: str, hook: str, client: int) -> Sender:
        stage, round = self.stages.by_group[group], self._members.round
        kept = self._state.clients.get(client, {})
        state = {
            name: kept.get(f"{group}/{name}", first).to(first, copy=True)
            for name, first in stage.first_client_state(self._start).items()
        }
        seed_own_code(self._settings, f"{group} {hook}", round, client)
        return Sender(
            id=client,
            round=round,
            size=int(self._sizes[client]),
            state=state,
            server_state=self._state.parts[group],
            rng=seeds.generator(self._settings.seed, f"{group} {hook}", round, client),
        )


def _stacked(by_client: Sequence[Named]) -> Named:
    return {name: torch.stack([own[name] for own in by_client]) for name in by_client[0]}
