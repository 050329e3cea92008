"""Prepare a run in which a stage protects each example: refuse what voids that, and plan steps."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from fedrun.config.schema import Settings
from fedrun.contracts.algorithm import Algorithm
from fedrun.contracts.stage import BUFFERS
from fedrun.contracts.task import Task, per_row
from fedrun.data.federated import FederatedData
from fedrun.engine import checks
from fedrun.engine.local.batches import ChunkWork, steps_per_epoch
from fedrun.engine.local.chunk import ChunkResult, ChunkTrainer
from fedrun.engine.local.local_parameters import LocalParameters
from fedrun.engine.local.plan import make_plan
from fedrun.engine.network.network import Network
from fedrun.engine.round.draw import GROUP, CohortSampler
from fedrun.engine.state import State
from fedrun.errors import UsageError

_SAMPLE_ROWS = 4


@dataclass
class StepPlanner:
    """Finds out in advance how many steps each client will take."""

    data: FederatedData
    network: Network
    task: Task
    algorithm: Algorithm
    sampler: CohortSampler

    def planned_steps(self, first_round: int = 1) -> np.ndarray:
        """Return each client's steps from this round to the last one. Cohorts are seeded."""
        totals = np.zeros(len(self.data.sizes), np.int64)
        config = self.sampler.settings.client
        per_epoch = steps_per_epoch(config, self.data.sizes)
        for ids, limits in self._cohorts[first_round - 1 :]:
            for epochs in self._epochs_by_start:  # A straggler's limit holds for each start.
                steps = epochs * per_epoch[ids]
                totals[ids] += steps if limits is None else np.minimum(steps, limits)
        return totals

    @cached_property
    def samples(self) -> list[ChunkResult]:
        """What a client with a few rows returns in the first and the last round, without stages."""
        settings, network, theta = self.sampler.settings, self.network, self.network.initial_weights
        plan = make_plan(
            settings,
            self.data,
            network,
            self.task,
            trace=None,
            memory=0,
            claims_subspace=False,
            keeps_state=True,
        )
        trainer = ChunkTrainer(plan, self.algorithm, self.task, LocalParameters(network.module, ()))
        server = self.algorithm.first_server_state(theta.clone())
        state = State(0, theta, network.initial_buffers, server=server)
        rows = self.data.train.take(np.arange(_SAMPLE_ROWS) % len(self.data.train))
        works = (
            ChunkWork(round, [0], np.array([_SAMPLE_ROWS]))
            for round in {1, max(settings.rounds, 1)}
        )
        return [trainer.train(state, work, rows) for work in works]

    @cached_property
    def _epochs_by_start(self) -> list[int]:
        """The epochs that the algorithm trains from its first start, and after each restart."""
        return max((sample.epochs_by_start for sample in self.samples), key=sum)

    @cached_property
    def _cohorts(self) -> list[tuple[np.ndarray, np.ndarray | None]]:
        state, cohorts = State(0, torch.empty(0), {}), []
        for _ in range(self.sampler.settings.rounds):
            cohort = self.sampler.draw(state)
            cohorts.append((cohort.ids, cohort.step_limits))
            past = dict.fromkeys(cohort.pending, State(0, state.weights, {}))
            state = replace(state, round=cohort.round, parts={GROUP: cohort.state}, past=past)
        return cohorts


def check_private_examples(settings: Settings, planner: StepPlanner) -> None:
    """Refuse what would let one example change more than its own gradient."""
    network, data = planner.network, planner.data
    if data.preparation.file_format.window:
        raise UsageError(
            "In a forecast, each row of the file is part of many windows, so an example's ε would "
            "not hold for a row. Protect whole clients instead.",
            {"privacy": "gaussian"},
        )
    if len(data.train) != len(data.source_rows.get("train", data.train)):
        raise UsageError(
            "The texts are cut into several examples each, so an example's ε would not hold for a "
            "text. Raise data.max_length above the longest text, or cut the texts in the file."
        )
    if network.has_batch_norm:
        raise UsageError(
            "BatchNorm mixes a batch's examples, so none has a gradient of its own to clip. With "
            "each example's privacy, use a model with GroupNorm or LayerNorm."
        )
    if settings.client.class_weight != "none":
        raise checks.rows_are_private("client.class_weight counts each client's labels")
    if settings.data.options.get("scale") == "client":
        raise UsageError(
            "data.scale=client takes statistics of each client's rows, which would void the ε of "
            "each example's privacy. Take them from public rows instead.",
            {"data.scale": "pooled", "data.public_fraction": 0.1},
        )
    if planner.task.couples_rows and _mixes_rows(planner.task, data, network):
        raise UsageError(
            "The loss of a batch is not the mean of its rows' losses, so no example has a gradient "
            "of its own to clip. With each example's privacy, use a loss that takes each row by "
            "itself, as reduction='none' does."
        )
    has_changed = any(BUFFERS in s.update and s.update[BUFFERS].any() for s in planner.samples)
    if has_changed or network.behaviour.changed_attributes:
        raise checks.rows_are_private("The model keeps statistics in a buffer or an attribute")
    planner.planned_steps()  # This refuses a participation that asks for the clients' losses.


@torch.no_grad()
def _mixes_rows(task: Task, data: FederatedData, network: Network) -> bool:
    """Return whether a batch's loss differs from the mean of its rows' losses, each taken alone."""
    rows, theta = data.sample(16), network.initial_weights
    noise = torch.randn(len(theta), generator=torch.Generator().manual_seed(0), dtype=theta.dtype)
    # The noise is for a model that starts at zero, where all rows have the same loss.
    network.bind_copy(theta + 0.01 * noise, network.initial_buffers)
    network.module.eval()

    def mean_loss(numbers: np.ndarray) -> float:
        x, labels = network.inputs.load(rows.take(numbers))
        return per_row(task.loss(network(x), network.targets(labels)), len(numbers)).mean().item()

    numbers = np.arange(len(rows))
    alone = np.mean([mean_loss(number) for number in numbers[:, None]])
    return not np.isclose(alone, mean_loss(numbers), rtol=1e-4)
