"""The user's own code is batched only after a trial shows that batching changes nothing."""

import warnings
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fedrun.contracts.algorithm import Algorithm, Clients, Update
from fedrun.contracts.part import Named
from fedrun.contracts.stage import BUFFERS
from fedrun.contracts.task import Task
from fedrun.engine.chunk import ChunkTrainer
from fedrun.engine.local.batches import Work, batch_rows
from fedrun.engine.local.kept import Kept
from fedrun.engine.plan import Plan
from fedrun.engine.state import State

_MOST_ROWS = 128
_CLIENTS = [0, 1, 2]


class _WithStray(Algorithm):
    """Sends client 0 far off. If others notice, the algorithm mixes clients, though perhaps only
    past a threshold that a small trial would never reach."""

    def __init__(self, algorithm: Algorithm) -> None:
        self._algorithm = algorithm

    def first_client_state(self, start: Tensor) -> Named:
        return self._algorithm.first_client_state(start)

    def client_update(self, clients: Clients) -> Update:
        if clients.ids[0] == 0:
            weights = clients.weights
            weights[0] += 1e4
            clients.restart(weights)
        return self._algorithm.client_update(clients)


@dataclass(frozen=True)
class _Case:
    algorithm: Algorithm
    round: int
    compared: list[int]  # the last of the clients


def tried(plan: Plan, algorithm: Algorithm, task: Task, kept: Kept, state: State) -> Plan:
    """Train three small clients alone and together, and restrict the plan until they agree."""
    if plan.at_once(int(plan.data.sizes.min())) == 1:
        return plan
    cases = [_Case(algorithm, 1, _CLIENTS)]
    if not plan.settings.algo.is_built_in:
        cases.append(_Case(_WithStray(algorithm), max(plan.settings.rounds, 1), _CLIENTS[1:]))

    def outcome(case: _Case, ids: list[int], padded: bool) -> Named:
        # Subspaces differ from client to client, and here their coordinates must be comparable.
        dense = replace(plan, why_dense="trial", padded=padded)
        return _outcome(ChunkTrainer(dense, case.algorithm, task, kept), state, case.round, ids)

    alone = [[outcome(case, [client], plan.padded) for client in case.compared] for case in cases]
    tolerance = {"fp64": 1e-7, "fp32": 1e-3}.get(plan.settings.precision, 5e-2)
    for padded in (True, False) if plan.padded else (False,):
        try:
            with warnings.catch_warnings(action="ignore"):
                together = [outcome(case, _CLIENTS, padded) for case in cases]
        except Exception as error:  # The same code has just run alone, so batching is the cause.
            cause = (str(error) or type(error).__name__).splitlines()[0][:90]
            return replace(plan, why_alone=f"the code cannot be batched: {cause}")
        if all(
            _agree(torch.cat([one[name] for one in expected]), value[-len(expected) :], tolerance)
            for expected, found in zip(alone, together, strict=True)
            for name, value in found.items()
        ):
            return replace(plan, padded=padded)
    return replace(plan, why_alone="batched, the code gives other results")


def _outcome(trainer: ChunkTrainer, state: State, round: int, ids: list[int]) -> Named:
    """All that some of the three clients give back. They take the first training rows."""
    train = trainer.plan.data.train
    batch = batch_rows(trainer.plan.settings.client.batch_size, _MOST_ROWS)
    sizes = np.array([batch + 3, batch + 3, max(2, batch - 1)])
    rows = np.split(np.arange(sizes.sum()) % len(train), sizes.cumsum()[:-1])
    examples = train.take(np.concatenate([rows[i] for i in ids]))
    chunk = trainer.train(state, Work(round, ids, sizes[ids]), examples)
    groups = {
        "update": chunk.update,
        "tag": chunk.tags,
        "state": chunk.state,
        "buffer": chunk.objective.buffers,
    }
    return {
        f"{group} {name}": value.double().reshape(len(ids), -1).clone()
        for group, values in groups.items()
        for name, value in values.items()
        if name != BUFFERS  # Compared one by one, since their sizes differ widely.
    }


def _agree(expected: Tensor, actual: Tensor, tolerance: float) -> bool:
    if expected.shape != actual.shape:
        return False
    expected, actual = expected.nan_to_num(0, 0, 0), actual.nan_to_num(0, 0, 0)
    return bool((expected - actual).norm() <= tolerance * expected.norm())
