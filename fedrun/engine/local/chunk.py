"""Running the algorithm on some clients at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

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
from fedrun.engine.gradients.perceptron import PerceptronObjective
from fedrun.engine.gradients.subspace import SubspaceObjective
from fedrun.engine.gradients.workspace import Workspace
from fedrun.engine.local import buffers
from fedrun.engine.local.batches import Batches, Work, balanced
from fedrun.engine.local.clients import LocalClients
from fedrun.engine.local.local_parameters import LocalParameters
from fedrun.engine.local.plan import Plan
from fedrun.engine.local.traffic import Watched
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
    up_bytes: dict[str, int]  # of each value in one client's update, before any stage
    state_bytes: int  # of the server's state that a client reads

    def update_of(self, row: int) -> Named:
        """One client's, in the model's own coordinates."""
        return {
            name: self.objective.lifted(rows[row], row)
            if is_vector(name, self.update)
            else rows[row]
            for name, rows in self.update.items()
        }


class ChunkTrainer:
    """If `may_count_calls`, `train` raises `OutOfStep` where clients cannot share a function."""

    def __init__(
        self,
        plan: Plan,
        algorithm: Algorithm,
        task: Task,
        local_parameters: LocalParameters,
        may_count_calls: bool = False,
    ) -> None:
        self._may_count_calls = may_count_calls
        self.plan, self._algorithm, self._task, self._local_parameters = (
            plan,
            algorithm,
            task,
            local_parameters,
        )
        self._workspace = Workspace()

    def examples_of(self, clients: Sequence[int]) -> Examples:
        if self._held is None:
            return self.plan.data.of_clients(clients)
        rows = self.plan.data.rows_of(clients)
        x = self._held.x.index_select(0, self.plan.network.inputs.upload(rows))
        return Examples(x, self._held.y[rows])

    @cached_property
    def _held(self) -> Examples | None:
        train = self.plan.data.train
        if not (self.plan.holds_data and isinstance(train, Examples)):
            return None
        return Examples(self.plan.network.inputs.stored(train.x), train.y)

    @torch.no_grad()
    def train(
        self,
        state: State,
        work: Work,
        examples: Examples,
        relabel: Callable[[Tensor, Work], Tensor] | None = None,
    ) -> Chunk:
        targets = self.plan.network.inputs.targets(examples.y)
        targets = relabel(targets, work) if relabel else targets
        server_state = Watched(state.server)
        clients = self._clients(replace(state, server=server_state), work, examples, targets)
        declared = checks.shapes(clients.state)
        seed_own_code(self.plan.settings, "client", work.round, work.ids[0])
        complaint = "client_update changed clients.start or clients.server_state in place."
        with checks.read_only([state.weights, *state.server.values()], complaint):
            returned = self._algorithm.client_update(clients)
        checks.check_client_state(clients.state, declared, "clients.state")
        values = checks.rows_of(returned, len(work.ids), clients.start)

        objective, local_parameters = clients.objective, self._local_parameters
        update = {
            name: local_parameters.narrowed(rows) if is_vector(name, values) else rows
            for name, rows in values.items()
            if "/" not in name
        }
        if sent := local_parameters.sent_buffers(state.buffers):
            update[BUFFERS] = buffers.change(sent, local_parameters.sent_buffers(objective.buffers))
        return Chunk(
            update=update,
            tags={name: rows for name, rows in values.items() if "/" in name},
            state=clients.state | local_parameters.state_of(clients.iterates, objective.buffers),
            loss=clients.loss,
            examples=clients.batches.examples,
            objective=objective,
            up_bytes={name: self._bytes(name, update, state) for name in update},
            state_bytes=sum(
                value.nbytes
                for name, value in state.server.items()
                if name in server_state.read and name not in self._algorithm.sent_once
            ),
        )

    def _bytes(self, name: str, update: Named, state: State) -> int:
        if name == BUFFERS:
            return sum(
                own.nbytes for own in self._local_parameters.sent_buffers(state.buffers).values()
            )
        if is_vector(name, update):  # It may be in a subspace here.
            return self._local_parameters.sent_size * update[name].element_size()
        return update[name][0].numel() * state.weights.element_size()

    def _clients(
        self, state: State, work: Work, examples: Examples, targets: Tensor
    ) -> LocalClients:
        plan, network = self.plan, self.plan.network
        states = [state.clients.get(client, {}) for client in work.ids]
        weights, first_buffers = self._local_parameters.first_tensors(
            state.weights, state.buffers, states
        )
        objective = self._objective(
            Problem(
                network=network,
                task=self._task,
                x=examples.x,
                targets=targets,
                sizes=work.sizes,
                weights=state.weights,
                buffers=first_buffers,
            )
        )
        is_sized = overrides(self._task, Task, "sizes")
        is_weighted = plan.settings.client.class_weight == "balanced"
        batches = Batches(
            plan.settings,
            network.inputs,
            work,
            keyed=bool(network.dropout or plan.data.is_augmented),
            row_sizes=self._task.sizes(targets).double().cpu().numpy() if is_sized else None,
            row_weights=balanced(targets.argmax(1).cpu().numpy(), work.sizes)
            if is_weighted
            else None,
        )
        return LocalClients(
            plan.settings,
            objective,
            batches,
            self._workspace,
            all_sizes=plan.data.sizes,
            padded=plan.padded,
            may_count_calls=self._may_count_calls,
            first_weights=weights if self._local_parameters else objective.start,
            state=self._algorithm_state(work.ids, states, state.weights),
            server_state=state.server,
        )

    def _algorithm_state(self, ids: Sequence[int], states: list[Named], theta: Tensor) -> Named:
        forms = self._algorithm.first_client_state(theta)
        stacked = {name: own.new_empty(len(ids), *own.shape) for name, own in forms.items()}
        for row, (client, state) in enumerate(zip(ids, states, strict=True)):
            if forms.keys() - state.keys():
                seed_own_code(self.plan.settings, "algo state", 0, client)
                state = self._algorithm.first_client_state(theta) | state
            for name, rows in stacked.items():
                rows[row].copy_(state[name], non_blocking=True)
        return stacked

    def _objective(self, problem: Problem) -> Objective:
        if problem.sizes[0] <= self.plan.subspace_rows:
            return SubspaceObjective(problem)
        if problem.network.is_linear:
            return LinearObjective(problem)
        if self.plan.has_closed_form and not self._task.couples_rows:  # It joins batches.
            return PerceptronObjective(problem, self._workspace)
        kind = ReplayedObjective if self.plan.is_replayed else ModuleObjective
        return kind(problem, self._workspace)


def is_vector(name: str, update: Named) -> bool:
    """Whether this value has a number for each weight."""
    return update[name].shape == update["delta"].shape and name != BUFFERS and "/" not in name
