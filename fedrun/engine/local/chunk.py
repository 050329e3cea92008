"""Run the algorithm on a chunk: some clients that train together as one batched model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial

import numpy as np
import torch
from torch import Tensor

from fedrun.contracts.algorithm import Algorithm
from fedrun.contracts.part import Named, StatefulPart
from fedrun.contracts.stage import BUFFERS, Stage
from fedrun.contracts.task import Task
from fedrun.data.examples import Examples
from fedrun.engine import checks
from fedrun.engine.gradients.objective import Objective, Problem, Workspace
from fedrun.engine.local.batches import (
    Batches,
    ChunkWork,
    PoissonBatches,
    Relabel,
    balanced_weights,
)
from fedrun.engine.local.buffers import flatten_changes
from fedrun.engine.local.clients import LocalClients
from fedrun.engine.local.local_parameters import LocalParameters
from fedrun.engine.local.paths import make_objective
from fedrun.engine.local.plan import Plan
from fedrun.engine.local.read_tracker import ReadTracker
from fedrun.engine.local.reading import ReadBatches, RowReader
from fedrun.engine.state import State
from fedrun.parts.hooks import overrides
from fedrun.support.usercode import seed_user_code


@dataclass(frozen=True)
class ChunkResult:
    """What a chunk's clients return. Each named tensor has one row for each client."""

    update: Named  # what they send, in the objective's coordinates
    tags: Named  # what they log
    state: Named  # what they keep for their next round
    loss: Tensor  # summed over the examples
    examples: float
    steps: np.ndarray  # each client's, over all of its starts
    epochs_by_start: list[int]
    objective: Objective
    server_state_read: Named  # the values of the server's state that they looked up

    def update_of(self, row: int) -> Named:
        """Return one client's update, mapped back from its subspace if it trained in one."""
        update = {name: rows[row] for name, rows in self.update.items()}
        vectors = [name for name in update if is_vector(name, self.update)]
        return update | {name: self.objective.to_model_space(update[name], row) for name in vectors}


@dataclass
class ChunkTrainer:
    """Trains chunks of clients.

    Set `may_count_calls` if the functions that the algorithm passes to `clients.train` may keep
    state. If the clients then take different numbers of steps, `train` raises `UnequalSteps`.
    """

    plan: Plan
    algorithm: Algorithm
    task: Task
    local_parameters: LocalParameters
    may_count_calls: bool = False
    changers: Sequence[StatefulPart] = ()  # the parts that define `change_batch`, in order
    private_stage: Stage | None = None  # the stage that defines `private_gradient`
    workspace: Workspace = field(default_factory=Workspace)

    def examples_of(self, clients: Sequence[int]) -> Examples:
        if self._data_on_gpu is None:
            return self.plan.data.examples_of(clients)
        rows = self.plan.data.rows_of(clients)
        x = self._data_on_gpu.x.index_select(0, self.plan.network.inputs.upload(rows))
        return Examples(x, self._data_on_gpu.y[rows])

    @cached_property
    def _data_on_gpu(self) -> Examples | None:
        train = self.plan.data.train
        if not (self.plan.keeps_data_on_gpu and isinstance(train, Examples)):
            return None
        return Examples(self.plan.network.inputs.upload_rows(train.x), train.y)

    @torch.no_grad()
    def train(
        self, state: State, work: ChunkWork, examples: Examples, relabel: Relabel | None = None
    ) -> ChunkResult:
        server_state = ReadTracker(state.server)
        clients = self.make_clients(replace(state, server=server_state), work, examples, relabel)
        declared = checks.shapes(clients.state)
        seed_user_code(self.plan.settings, "client", work.round, work.ids[0])
        message = "client_update changed clients.start or clients.server_state in place."
        with checks.read_only([state.weights, *state.server.values()], message):
            returned = self.algorithm.client_update(clients)
        checks.check_client_state(clients.state, declared, "clients.state")
        values = checks.as_client_rows(returned, len(work.ids), clients.start)

        objective, local = clients.objective, self.local_parameters
        update = {
            name: local.drop_local(rows) if is_vector(name, values) else rows
            for name, rows in values.items()
            if "/" not in name
        }
        if sent := local.sent_buffers(state.buffers):
            update[BUFFERS] = flatten_changes(sent, local.sent_buffers(objective.buffers))
        return ChunkResult(
            update=update,
            tags={name: rows for name, rows in values.items() if "/" in name},
            state=clients.state | local.local_tensors(clients.stepper.weights, objective.buffers),
            loss=clients.stepper.loss,
            examples=clients.batches.examples,
            steps=clients.batches.total_steps,
            epochs_by_start=clients.batches.epochs_by_start,
            objective=objective,
            server_state_read={k: v for k, v in state.server.items() if k in server_state.read},
        )

    def make_clients(
        self, state: State, work: ChunkWork, examples: Examples, relabel: Relabel | None = None
    ) -> LocalClients:
        plan, network, theta = self.plan, self.plan.network, state.weights
        states = [state.clients.get(client, {}) for client in work.ids]
        weights, buffers = self.local_parameters.start_tensors(theta, state.buffers, states)

        @cache
        def all_targets() -> Tensor:
            targets = network.targets(network.inputs.upload_labels(examples.y))
            return relabel(targets, work) if relabel else targets

        targets = None if plan.data.has_live_targets else all_targets()
        problem = Problem(
            network, self.task, examples.x, targets, work.sizes, theta, buffers, self.workspace
        )
        objective = make_objective(plan, problem)
        reader = RowReader(plan, problem, work, relabel, self.changers)
        return LocalClients(
            objective,
            reader,
            partial(self._make_batches, reader, all_targets),
            all_targets=all_targets,
            may_count_calls=self.may_count_calls,
            private_stage=self.private_stage,
            first_weights=weights if self.local_parameters else objective.start,
            state=self._algorithm_state(work.ids, states, theta),
            server_state=state.server,
        )

    def _make_batches(self, reader: RowReader, all_targets: Callable[[], Tensor]) -> Batches:
        plan, network, work, targets = (
            self.plan,
            self.plan.network,
            reader.work,
            reader.problem.targets,
        )
        count_examples = self.task.sizes if overrides(self.task, Task, "sizes") else None
        row_sizes = row_weights = None
        if count_examples and targets is not None:
            row_sizes, count_examples = count_examples(targets).double().cpu().numpy(), None
        if plan.settings.client.class_weight == "balanced":
            targets = all_targets().reshape(work.sizes.sum(), -1)
            classes = targets.argmax(1) if targets.shape[1] > 1 else targets[:, 0].long()
            row_weights = balanced_weights(classes.cpu().numpy(), work.sizes)
        keyed = bool(network.dropout or plan.data.is_augmented or plan.loader)
        common = plan.settings, network.inputs, work, keyed, row_sizes, row_weights
        if self.private_stage:
            return PoissonBatches(*common)
        if plan.loader or self.changers:
            return ReadBatches(*common, reader, count_examples)
        return Batches(*common)

    def _algorithm_state(self, ids: Sequence[int], states: list[Named], theta: Tensor) -> Named:
        first = self.algorithm.first_client_state(theta)
        stacked = {name: value.new_empty(len(ids), *value.shape) for name, value in first.items()}
        for row, (client, state) in enumerate(zip(ids, states, strict=True)):
            if first.keys() - state.keys():
                seed_user_code(self.plan.settings, "algo state", 0, client)
                state = self.algorithm.first_client_state(theta) | state
            for name, rows in stacked.items():
                rows[row].copy_(state[name], non_blocking=True)
        return stacked


def is_vector(name: str, update: Named) -> bool:
    """Return whether this value of an update has one number for each weight."""
    return update[name].shape == update["delta"].shape and name != BUFFERS and "/" not in name
