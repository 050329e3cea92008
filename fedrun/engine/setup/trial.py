"""Short trial runs that show whether a user's code can be batched, and the stages can work."""

import math
import textwrap
import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedrun.contracts.algorithm import Algorithm, Update
from fedrun.contracts.clients import Clients
from fedrun.contracts.part import Named
from fedrun.contracts.server import Server
from fedrun.contracts.stage import BUFFERS, Stage
from fedrun.contracts.task import Task
from fedrun.engine.checks import NotPerClient
from fedrun.engine.local.batches import ChunkWork, rows_per_batch
from fedrun.engine.local.chunk import ChunkTrainer
from fedrun.engine.local.local_parameters import LocalParameters
from fedrun.engine.local.plan import Plan
from fedrun.engine.network.network import Network
from fedrun.engine.round.server import server_as_client
from fedrun.engine.round.stages import Stages
from fedrun.engine.state import State, clone_tensors
from fedrun.errors import UsageError
from fedrun.models.small import Linear
from fedrun.parts.hooks import overrides
from fedrun.support import seeds

_MOST_ROWS, _GRADIENT_ROWS = 128, 4
_CLIENTS = [0, 1, 2]


def try_batching(
    plan: Plan, algorithm: Algorithm, task: Task, local_parameters: LocalParameters, state: State
) -> Plan:
    """Train three small clients alone and together, and restrict the plan until they agree."""

    def outcomes(ids: list[int], padded: bool) -> Named:
        # Without the subspace, all results are in the same coordinates and can be compared.
        dense = replace(plan, why_no_subspace="trial", padded=padded)
        return _outcomes(ChunkTrainer(dense, algorithm, task, local_parameters), state, ids)

    alone = [outcomes([client], plan.padded) for client in _CLIENTS]
    for padded in (True, False) if plan.padded else (False,):
        try:
            with warnings.catch_warnings(action="ignore"):
                together = outcomes(_CLIENTS, padded)
        except Exception as error:  # The same code has just run alone, so batching is the cause.
            cause = textwrap.shorten(str(error) or type(error).__name__, 110, placeholder="…")
            return replace(plan, why_not_batched=f"the code cannot be batched: {cause}")
        if all(single.keys() == together.keys() for single in alone) and all(
            _agree(torch.cat([single[name] for single in alone]), together[name], plan)
            for name in together
        ):
            return replace(plan, padded=padded)
    return replace(plan, why_not_batched="batched, the code gives other results")


@torch.no_grad()
def first_gradient(plan: Plan, task: Task, state: State) -> Tensor:
    """Return the gradient on a batch of a few real rows."""
    plan = replace(plan, why_no_subspace="trial")
    trainer = ChunkTrainer(plan, Algorithm(), task, LocalParameters(plan.network.module, ()))
    rows = plan.data.sample(_GRADIENT_ROWS)
    work = ChunkWork(1, [0], np.array([len(rows)]))
    return trainer.make_clients(state, work, rows).batch_gradient()


def gives_gradient(plan: Plan, task: Task, state: State, expected: Tensor) -> bool:
    try:
        return _agree(expected, first_gradient(plan, task, state), plan)
    except Exception:  # The module has just run as it is written, so the fast path is the cause.
        return False


def mixes_clients(plan: Plan, algorithm: Algorithm, task: Task) -> bool:
    """Return whether a client's update depends on the other clients in its chunk.

    A linear model stands in for the real one, which may be too large or impossible to batch.
    """
    data = plan.data
    if data.are_token_ids or not (plan.network.output_format.row_length and data.input_shape):
        return False  # Only the real model fits this data, so `try_batching` decides.
    module = Linear(math.prod(data.input_shape), data.outputs, bias=True)
    try:
        network = Network(module, data, task, plan.settings.precision, trusted=True)
    except UsageError:  # A Dataset may give integers.
        return False
    plan = replace(
        plan,
        network=network,
        why_no_subspace="trial",
        padded=not plan.takes_trees,
        trace=None,
        compiled=None,
    )

    def outcomes_of_others(distance: float) -> Named:
        with_outlier = _WithOutlier(algorithm, distance)
        trainer = ChunkTrainer(plan, with_outlier, task, LocalParameters(module, ()))
        theta = network.initial_weights
        state = State(0, theta, {}, server=algorithm.first_server_state(theta.clone()))
        return {name: rows[1:] for name, rows in _outcomes(trainer, state, _CLIENTS).items()}

    try:
        near, far = outcomes_of_others(0), outcomes_of_others(1e4)
        return not all(_agree(near[name], far[name], plan) for name in near)
    except NotPerClient:
        return True
    except Exception:  # The algorithm needs its real model, so `try_batching` decides.
        return False


def describe_stages(stages: Stages, trainer: ChunkTrainer, state: State) -> dict[str, Any]:
    """Return the stages' descriptions by group, after each stage has checked sample updates.

    The samples are what a client with four examples would send in the next and the last round.
    """
    settings, data, descriptions = trainer.plan.settings, trainer.plan.data, {}
    for group, stage in stages.by_group.items():
        server = Server(
            round=state.round,
            share=0.0,
            state=clone_tensors(state.parts[group]),
            start=trainer.local_parameters.drop_local(state.weights),
            ids=list(range(settings.cohort_size(len(data.sizes)))),
            rng=seeds.generator(settings.seed, f"{group} start", state.round),
            _make_client=server_as_client(trainer, state, state.round + 1),
        )
        if overrides(stage, Stage, "check_start"):
            rows = data.train.take(np.arange(4) % len(data.train))
            for round in sorted({state.round + 1, max(state.round + 1, settings.rounds)}):
                work = ChunkWork(round, [0], np.array([4]))
                stage.check_start(trainer.train(state, work, rows).update_of(0), server)
        if description := stage.describe(server):
            descriptions[group] = description
    return descriptions


class _WithOutlier(Algorithm):
    """Wraps an algorithm, and moves the first client's weights by `distance` before it trains.

    If the other clients' updates change too, the algorithm mixes clients. A large distance also
    reveals mixing that begins only past a threshold, as clipping does.
    """

    def __init__(self, algorithm: Algorithm, distance: float) -> None:
        self._algorithm, self._distance = algorithm, distance

    def first_client_state(self, start: Tensor) -> Named:
        return self._algorithm.first_client_state(start)

    def client_update(self, clients: Clients) -> Update:
        weights = clients.weights
        weights[0] += self._distance
        clients.restart(weights)
        return self._algorithm.client_update(clients)


def _outcomes(trainer: ChunkTrainer, state: State, ids: list[int]) -> Named:
    """Train some of the three trial clients, and return every tensor that they produce.

    A user's algorithm is tried in the last round too, since it may have several phases.
    """
    settings, train = trainer.plan.settings, trainer.plan.data.train
    batch = rows_per_batch(settings.client.batch_size, _MOST_ROWS)
    sizes = np.array([batch + 3, batch + 3, max(2, batch - 1)])
    random_rows = seeds.generator(0, "trial").integers(len(train), size=sizes.sum())
    by_client = np.split(random_rows, sizes.cumsum()[:-1])
    examples = train.take(np.concatenate([by_client[client] for client in ids]))
    real_ids = [client % len(trainer.plan.data.sizes) for client in ids]
    outcomes = {}
    for round in {1, 1 if settings.algo.is_built_in else max(settings.rounds, 1)}:
        chunk = trainer.train(state, ChunkWork(round, real_ids, sizes[ids]), examples)
        sent = {name: rows for name, rows in chunk.update.items() if name != BUFFERS}
        groups = [sent, chunk.tags, chunk.state, chunk.objective.buffers]
        for group, values in enumerate(groups):
            for name, value in values.items():
                real = torch.view_as_real(value) if value.is_complex() else value
                flat = real[..., None].flatten(1).to(torch.float64, copy=True)
                outcomes[f"{round} {group} {name}"] = flat
    return outcomes


def _agree(expected: Tensor, actual: Tensor, plan: Plan) -> bool:
    if expected.shape != actual.shape:
        return False
    tolerance = {"fp64": 1e-7, "fp32": 1e-3}.get(plan.settings.precision, 5e-2)
    expected, actual = expected.nan_to_num(0, 0, 0), actual.nan_to_num(0, 0, 0)
    return bool((expected - actual).norm() <= tolerance * expected.norm())
