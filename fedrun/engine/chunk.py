"""Running the algorithm on some clients at once."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fedrun.contracts.algorithm import Algorithm
from fedrun.contracts.part import Named
from fedrun.contracts.stage import BUFFERS
from fedrun.contracts.task import Task
from fedrun.data.examples import Examples
from fedrun.engine import checks
from fedrun.engine.gradients.linear import LinearObjective
from fedrun.engine.gradients.module import ModuleObjective, ReplayedObjective
from fedrun.engine.gradients.objective import Objective, Problem
from fedrun.engine.gradients.subspace import SubspaceObjective
from fedrun.engine.gradients.workspace import Workspace
from fedrun.engine.local.batches import Batches, Work
from fedrun.engine.local.clients import LocalClients
from fedrun.engine.local.kept import Kept
from fedrun.engine.plan import Plan
from fedrun.engine.state import State
from fedrun.parts.hooks import overrides
from fedrun.parts.usercode import seed_own_code


@dataclass(frozen=True)
class Chunk:
    """What the clients give back. The named tensors have a row for each of them."""

    update: Named  # all that they send, in the objective's coordinates
    tags: Named
    state: Named  # all that they keep
    loss: Tensor  # summed over the examples
    examples: float
    objective: Objective

    def update_of(self, row: int) -> Named:
        """One client's, in the model's own coordinates."""
        return {
            name: self.objective.lifted(rows[row], row)
            if is_vector(name, self.update)
            else rows[row]
            for name, rows in self.update.items()
        }


class ChunkTrainer:
    def __init__(self, plan: Plan, algorithm: Algorithm, task: Task, kept: Kept) -> None:
        self.plan, self._algorithm, self._task, self._kept = plan, algorithm, task, kept
        self._workspace = Workspace()

    @torch.no_grad()
    def train(
        self,
        state: State,
        work: Work,
        examples: Examples,
        relabel: Callable[[Tensor, Work], Tensor] | None = None,
    ) -> Chunk:
        targets = self.plan.network.inputs.targets(examples.y)
        clients = self._clients(
            state, work, examples, relabel(targets, work) if relabel else targets
        )
        declared = checks.shapes(clients.state)
        seed_own_code(self.plan.settings, "client", work.round, work.ids[0])
        complaint = "client_update changed clients.start or clients.server_state in place."
        with checks.read_only([state.weights, *state.server.values()], complaint):
            returned = self._algorithm.client_update(clients)
        checks.check_client_state(clients.state, declared, "clients.state")
        values = checks.rows_of(returned, len(work.ids), clients.start)

        objective, kept = clients.objective, self._kept
        update = {
            name: kept.narrowed(rows) if is_vector(name, values) else rows
            for name, rows in values.items()
            if "/" not in name
        }
        if sent := kept.sent_buffers(state.buffers):
            update[BUFFERS] = _change(sent, kept.sent_buffers(objective.buffers))
        return Chunk(
            update=update,
            tags={name: rows for name, rows in values.items() if "/" in name},
            state=clients.state | kept.state_of(clients.iterates, objective.buffers),
            loss=clients.loss,
            examples=clients.batches.examples,
            objective=objective,
        )

    def _clients(
        self, state: State, work: Work, examples: Examples, targets: Tensor
    ) -> LocalClients:
        plan, network = self.plan, self.plan.network
        states = [state.clients.get(client, {}) for client in work.ids]
        weights, buffers = self._kept.first_tensors(state.weights, state.buffers, states)
        objective = self._objective(
            Problem(
                network=network,
                task=self._task,
                x=examples.x,
                targets=targets,
                sizes=work.sizes,
                weights=state.weights,
                buffers=buffers,
            )
        )
        is_sized = overrides(self._task, Task, "sizes")
        batches = Batches(
            plan.settings,
            network.inputs,
            work,
            keyed=bool(network.dropout or plan.data.is_augmented),
            row_sizes=self._task.sizes(targets).double().cpu().numpy() if is_sized else None,
        )
        return LocalClients(
            plan.settings,
            objective,
            batches,
            self._workspace,
            padded=plan.padded,
            first_weights=weights if self._kept else objective.start,
            state=_stacked(states, self._algorithm.first_client_state(state.weights)),
            server_state=state.server,
        )

    def _objective(self, problem: Problem) -> Objective:
        if problem.sizes[0] <= self.plan.subspace_rows:
            return SubspaceObjective(problem)
        if problem.network.is_linear:
            return LinearObjective(problem)
        kind = ReplayedObjective if self.plan.is_replayed else ModuleObjective
        return kind(problem, self._workspace)


def is_vector(name: str, update: Named) -> bool:
    """Whether this value has a number for each weight."""
    return update[name].shape == update["delta"].shape and name != BUFFERS and "/" not in name


def changed_buffers(buffers: Named, change: Tensor) -> Named:
    """After the mean of the changes that the clients sent."""
    values = (_joined(buffers, 1)[0] + change).split([old.numel() for old in buffers.values()])
    return {
        name: (new if old.is_floating_point() else new.round())
        .to(old.dtype, copy=True)
        .view(old.shape)
        for (name, old), new in zip(buffers.items(), values, strict=True)
    }


def _change(first: Named, trained: Named) -> Tensor:
    """Changes are averaged, so that a buffer which no client touched keeps its every bit."""
    clients = len(next(iter(trained.values())))
    before, after = _joined(first, 1), _joined(trained, clients)
    return (after - before).masked_fill_(after == before, 0)


def _joined(buffers: Named, clients: int) -> Tensor:
    return torch.cat([buffer.reshape(clients, -1).double() for buffer in buffers.values()], dim=1)


def _stacked(states: list[Named], first: Named) -> Named:
    stacked = {name: own.new_empty(len(states), *own.shape) for name, own in first.items()}
    for name, rows in stacked.items():
        for row, state in zip(rows, states, strict=True):
            row.copy_(state.get(name, first[name]))
    return stacked
