"""The user's own code is batched only after a trial shows that batching changes nothing."""

import math
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedrun.contracts.algorithm import Algorithm, Clients, Update
from fedrun.contracts.part import Named
from fedrun.contracts.stage import BUFFERS
from fedrun.contracts.task import Task
from fedrun.engine.checks import NotPerClient
from fedrun.engine.local.batches import Work, batch_rows
from fedrun.engine.local.chunk import ChunkTrainer
from fedrun.engine.local.local_parameters import LocalParameters
from fedrun.engine.local.plan import Plan
from fedrun.engine.network.network import Network
from fedrun.engine.state import State
from fedrun.models.small import Linear
from fedrun.support import seeds

_MOST_ROWS = 128
_CLIENTS = [0, 1, 2]


def tried(
    plan: Plan, algorithm: Algorithm, task: Task, local_parameters: LocalParameters, state: State
) -> Plan:
    """Train three small clients alone and together, and restrict the plan until they agree."""
    if plan.at_once(int(plan.data.sizes.min())) == 1:
        return plan

    def outcomes(ids: list[int], padded: bool) -> Named:
        trainer = ChunkTrainer(_dense(plan, padded=padded), algorithm, task, local_parameters)
        return dict(_outcomes(trainer, state, ids))

    each = [outcomes([client], plan.padded) for client in _CLIENTS]
    for padded in (True, False) if plan.padded else (False,):
        try:
            with warnings.catch_warnings(action="ignore"):
                together = outcomes(_CLIENTS, padded)
        except Exception as error:  # The same code has just run alone, so batching is the cause.
            cause = textwrap.shorten(str(error) or type(error).__name__, 110, placeholder="…")
            return replace(plan, why_alone=f"the code cannot be batched: {cause}")
        if all(own.keys() == together.keys() for own in each) and all(
            _agree(torch.cat([own[name] for own in each]), together[name], plan)
            for name in together
        ):
            return replace(plan, padded=padded)
    return replace(plan, why_alone="batched, the code gives other results")


def mixes_clients(plan: Plan, algorithm: Algorithm, task: Task) -> bool:
    """Whether a client's update depends on others in its chunk.

    A linear model stands in for the real one, which may be too large or too odd to batch.
    """
    data = plan.data
    if data.are_ids:  # `tried` judges it on the real model.
        return False
    module = Linear(math.prod(data.input_shape), data.outputs, bias=True)
    network = Network(module, data, plan.settings.precision, trusted=True)
    plan = _dense(plan, network=network, padded=True)

    def of_others(distance: float) -> Named:
        trainer = ChunkTrainer(
            plan, _WithStray(algorithm, distance), task, LocalParameters(module, ())
        )
        theta = network.initial_weights
        state = State(0, theta, {}, server=algorithm.first_server_state(theta.clone()))
        return {name: rows[1:] for name, rows in _outcomes(trainer, state, _CLIENTS)}

    with suppress(Exception):  # The algorithm needs its real model, and `tried` will judge it.
        try:
            near, far = of_others(0), of_others(1e4)
        except NotPerClient:
            return True
        return not all(_agree(near[name], far[name], plan) for name in near)
    return False


def sample_updates(trainer: ChunkTrainer, state: State) -> Iterator[Named]:
    """What a small client would send in the next round, and in the last."""
    rows = trainer.plan.data.train.take(np.arange(4) % len(trainer.plan.data.train))
    for round in sorted({state.round + 1, max(state.round + 1, trainer.plan.settings.rounds)}):
        yield trainer.train(state, Work(round, [0], np.array([4])), rows).update_of(0)


class _WithStray(Algorithm):
    """Starts client 0 far off, so that mixing shows even if it begins only past a threshold."""

    def __init__(self, algorithm: Algorithm, distance: float) -> None:
        self._algorithm, self._distance = algorithm, distance

    def first_client_state(self, start: Tensor) -> Named:
        return self._algorithm.first_client_state(start)

    def client_update(self, clients: Clients) -> Update:
        weights = clients.weights
        weights[0] += self._distance
        clients.restart(weights)
        return self._algorithm.client_update(clients)


def _dense(plan: Plan, **changes: Any) -> Plan:
    """Subspaces differ from client to client, and here their coordinates must be comparable."""
    return replace(plan, why_dense="trial", **changes)


def _outcomes(trainer: ChunkTrainer, state: State, ids: list[int]) -> Iterator[tuple[str, Tensor]]:
    """All that some of the three clients give back, in the first round and in the last."""
    settings, train = trainer.plan.settings, trainer.plan.data.train
    batch = batch_rows(settings.client.batch_size, _MOST_ROWS)
    sizes = np.array([batch + 3, batch + 3, max(2, batch - 1)])
    anywhere = seeds.generator(0, "trial").integers(len(train), size=sizes.sum())
    rows = np.split(anywhere, sizes.cumsum()[:-1])
    examples = train.take(np.concatenate([rows[client] for client in ids]))
    real_ids = [client % len(trainer.plan.data.sizes) for client in ids]
    for round in {1, 1 if settings.algo.is_built_in else max(settings.rounds, 1)}:
        chunk = trainer.train(state, Work(round, real_ids, sizes[ids]), examples)
        sent = {name: own for name, own in chunk.update.items() if name != BUFFERS}
        groups = [sent, chunk.tags, chunk.state, chunk.objective.buffers]
        for group, values in enumerate(groups):
            for name, value in values.items():
                real = torch.view_as_real(value) if value.is_complex() else value
                yield (
                    f"{round} {group} {name}",
                    real[..., None].flatten(1).to(torch.float64, copy=True),
                )


def _agree(expected: Tensor, actual: Tensor, plan: Plan) -> bool:
    if expected.shape != actual.shape:
        return False
    tolerance = {"fp64": 1e-7, "fp32": 1e-3}.get(plan.settings.precision, 5e-2)
    expected, actual = expected.nan_to_num(0, 0, 0), actual.nan_to_num(0, 0, 0)
    return bool((expected - actual).norm() <= tolerance * expected.norm())
