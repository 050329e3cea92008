"""Passing updates through the stages: compression, attack, privacy and aggregation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedrun.contracts.part import Named
from fedrun.contracts.stage import Sender, Stage
from fedrun.engine import checks
from fedrun.engine.local.batches import ChunkWork
from fedrun.engine.machine.spill import StoreTensor
from fedrun.engine.round.draw import CohortSampler, DrawnCohort
from fedrun.engine.round.server import MakeClient, make_server
from fedrun.engine.state import State, clone_tensors
from fedrun.errors import UsageError
from fedrun.parts.hooks import overrides
from fedrun.support import seeds
from fedrun.support.usercode import seed_user_code

ClientTensors = dict[tuple[int, str], Tensor]  # new values of clients' state, by client and name


class Stages:
    """Holds a run's active stages, and lists for each hook the stages that override it."""

    def __init__(self, stages: dict[str, Stage]) -> None:
        self.by_group = {group: part for group, part in stages.items() if type(part) is not Stage}

        def groups_with(hook: str) -> list[str]:
            return [group for group, part in self.by_group.items() if overrides(part, Stage, hook)]

        self.relabelling = groups_with("relabel")
        self.changing = groups_with("change_batch")
        self.private = groups_with("private_gradient")
        self.sending = groups_with("send")
        self.gathering = groups_with("gather")
        self.aggregating = groups_with("aggregate")
        self.adjusting = groups_with("adjust")
        self.recording = groups_with("record_round")
        self.hiding = [group for group, stage in self.by_group.items() if stage.hides_cohort]
        self.need_all_rows = bool(self.gathering or self.aggregating)
        self.act_on_empty_rounds = any(stage.acts_on_empty_rounds for stage in stages.values())
        # Up to the first stage that gathers, `send` runs on the rank that trained the client.
        groups = list(self.by_group)
        split = groups.index(self.gathering[0]) + 1 if self.gathering else len(groups)
        self.sending_early = [group for group in groups[:split] if group in self.sending]
        self.sending_late = [group for group in groups[split:] if group in self.sending]


@dataclass
class StageRunner:
    """Calls the stages' hooks in one round, and checks what they return."""

    stages: Stages
    sampler: CohortSampler
    state: State
    cohort: DrawnCohort
    theta: Tensor  # the global weights, without the parameters that stay with the clients
    store_tensor: StoreTensor
    make_client: MakeClient | None = None  # makes the server a client, if it has rows

    def __post_init__(self) -> None:
        self._settings = settings = self.sampler.settings
        self.servers = {
            group: make_server(
                group, settings, self.cohort, self.theta, self.state.parts[group], self.make_client
            )
            for group in self.stages.by_group
        }
        self.client_tensors: ClientTensors = {}  # what the stages and the algorithm have stored

    def relabel(self, targets: Tensor, work: ChunkWork) -> Tensor:
        for group in self.stages.relabelling:
            if not isinstance(targets, Tensor):
                hook = self._hook_name(group, "relabel")
                raise UsageError(f"{hook} needs the targets as one tensor, and these are several.")
            relabelled = []
            for client, old in zip(work.ids, targets.split(work.sizes.tolist()), strict=True):
                new, _ = self._call_on_client(group, "relabel", old.clone(), client)
                if getattr(new, "shape", None) != old.shape:
                    hook = self._hook_name(group, "relabel")
                    raise UsageError(f"{hook} must return targets of the same shape.")
                relabelled.append(new.to(old.dtype))
            targets = torch.cat(relabelled)
        return targets

    def send(
        self, groups: Sequence[str], update: Named, client: int, tag_sums: Named
    ) -> tuple[Named, dict[str, float]]:
        """Pass one client's update through these stages, and add what they log to `tag_sums`.

        Return the new update, and the size in bytes of each value that a stage compressed.
        """
        sizes: dict[str, float] = {}
        for group in groups:
            sent, sender = self._call_on_client(group, "send", clone_tensors(update), client)
            sizes |= sender.bytes
            update, tags = self._check_and_split(sent, update, (), self._hook_name(group, "send"))
            for name, value in sender.state.items():
                self.client_tensors[client, f"{group}/{name}"] = self.store_tensor(value)
            [share] = self.cohort.shares[self.cohort.positions([client])]
            for name, value in tags.items():
                tag_sums[name] = tag_sums.get(name, 0) + share * value.double().reshape(())
        return update, sizes

    def gather(self, updates: Named) -> tuple[Named, Named]:
        """Pass all updates through the remaining stages. Return them and what `send` logged."""
        ids, tags = self.cohort.ids.tolist(), Named()
        for group in self.stages.by_group:
            if group in self.stages.sending_late:
                sent: Named = {}
                for row, client in enumerate(ids):
                    update = {name: rows[row] for name, rows in updates.items()}
                    set_row(sent, self.send([group], update, client, tags)[0], row, len(ids))
                updates = sent
            if group in self.stages.gathering:
                updates = self._call_on_server(group, "gather", updates, (len(ids),))
        return updates, tags

    def aggregate(self, updates: Named) -> Named:
        return self._call_on_server("aggregate", "aggregate", updates)

    def adjust(self, mean: Named) -> Named:
        for group in self.stages.adjusting:
            mean = self._call_on_server(group, "adjust", mean)
        return mean

    def record_round(self, steps: np.ndarray) -> None:
        """Tell the stages how many steps each client of the cohort took."""
        for group in self.stages.recording:
            server = self.servers[group]
            server.steps = steps
            seed_user_code(self._settings, f"{group} record_round", server.round)
            self.stages.by_group[group].record_round(server)
            checks.check_only_tensors(server.state, "server.state")

    def _call_on_client(self, group: str, hook: str, value: Any, client: int) -> tuple[Any, Sender]:
        """Call a stage's hook for one client. Return its result, and the `Sender` that it got."""
        stage, round = self.stages.by_group[group], self.cohort.round
        stored = self.state.clients.get(client, {})
        seed_user_code(self._settings, f"{group} state", 0, client)
        first = stage.first_client_state(self.theta)
        sender = Sender(
            id=client,
            round=round,
            size=int(self.sampler.sizes[client]),
            state={k: stored.get(f"{group}/{k}", v).to(v, copy=True) for k, v in first.items()},
            server_state=self.state.parts[group],
            rng=seeds.generator(self._settings.seed, f"{group} {hook}", round, client),
        )
        seed_user_code(self._settings, f"{group} {hook}", round, client)
        message = f"{self._hook_name(group, hook)} changed client.server_state in place."
        with checks.read_only(sender.server_state.values(), message):
            result = getattr(stage, hook)(value, sender)
        checks.check_client_state(sender.state, checks.shapes(first), "client.state")
        return result, sender

    def _call_on_server(self, group: str, hook: str, values: Named, rows: tuple = ()) -> Named:
        server, name = self.servers[group], self._hook_name(group, hook)
        seed_user_code(self._settings, f"{group} {hook}", server.round)
        shares = server.shares
        message = f"{name} changed server.start or server.shares, which are read only."
        with checks.read_only([server.start, shares], message):
            result = getattr(self.stages.by_group[group], hook)(dict(values), server)
        if server.shares is not shares:
            raise UsageError(message)
        checks.check_only_tensors(server.state, "server.state")
        server.state = clone_tensors(server.state)  # Later parts may change the result in place.
        result, tags = self._check_and_split(result, values, rows, name)
        server.log |= tags
        return result

    def _check_and_split(
        self, result: Named, received: Named, rows: tuple, hook: str
    ) -> tuple[Named, Named]:
        """Check a hook's result, and split it into the update and the tags (names with a slash)."""
        checks.check_delta(result, (*rows, len(self.theta)), hook)
        if lost := received.keys() - result.keys():
            raise UsageError(f"{hook} must pass on all that it is given, '{min(lost)}' too.")
        update, tags = Named(), Named()
        for name, value in result.items():
            is_float = isinstance(value, Tensor) and value.is_floating_point()
            dtype = None if is_float else self.theta.dtype
            destination = tags if "/" in name else update
            destination[name] = torch.as_tensor(value, dtype=dtype, device=self.theta.device)
        return update, tags

    def _hook_name(self, group: str, hook: str) -> str:
        return f"{type(self.stages.by_group[group]).__name__}.{hook}"


def set_row(rows: Named, update: Named, position: int, count: int) -> None:
    for name, value in update.items():
        if name not in rows:
            rows[name] = value.new_zeros(count, *value.shape)
        rows[name][position] = value
