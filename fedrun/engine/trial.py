"""The user's own code is batched only after a trial shows that batching changes nothing."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedrun.algorithms.base import Algorithm, Update
from fedrun.engine.cohort import Trainer
from fedrun.engine.local.batches import batch_rows
from fedrun.engine.machine.ranks import Ranks
from fedrun.engine.plan import Plan
from fedrun.engine.state import Named, State

_MOST_ROWS = 128


class _WithStray(Algorithm):
    """Sends client 0 far off. If others notice, the algorithm mixes clients, though perhaps only
    past a threshold that a small trial would never reach."""

    def __init__(self, algorithm: Algorithm) -> None:
        self._algorithm = algorithm
        self.__dict__["client_state"] = algorithm.client_state

    def client_update(self, clients: Any) -> Update:
        if clients.ids[0] == 0:
            clients.iterates[0] += 1e4
        return self._algorithm.client_update(clients)


def try_batching(plan: Plan, algorithm: Algorithm, state: State) -> None:
    """Train three small clients alone and together, and restrict the plan until they agree."""
    if plan.at_once(int(plan.data.sizes.min())) == 1:
        return
    # Subspaces differ from client to client, and here their coordinates must be comparable.
    dense = replace(plan, why_dense="trial")
    cases = [(Trainer(dense, algorithm, Ranks()), state, [0, 1, 2])]
    if plan.settings.algo.name == "custom":
        last = replace(state, round=max(plan.settings.rounds - 1, 0))
        cases.append((Trainer(dense, _WithStray(algorithm), Ranks()), last, [1, 2]))
    alone = [[_outcome(trainer, start, [i]) for i in ids] for trainer, start, ids in cases]
    tolerance = {"fp64": 1e-7, "fp32": 1e-3}.get(plan.settings.precision, 5e-2)

    for padded in (True, False) if plan.padded else (False,):
        dense.padded = padded
        try:
            with warnings.catch_warnings(action="ignore"):
                together = [_outcome(trainer, start, [0, 1, 2]) for trainer, start, _ in cases]
        except Exception as error:  # The same code has just run alone, so batching is the cause.
            cause = (str(error) or type(error).__name__).splitlines()[0][:90]
            plan.why_alone = f"the code cannot be batched: {cause}"
            return
        if all(
            _agree(torch.cat([one[name] for one in expected]), value[-len(expected) :], tolerance)
            for expected, found in zip(alone, together, strict=True)
            for name, value in found.items()
        ):
            plan.padded = padded
            return
    plan.why_alone = "batched, the code gives other results"


def _outcome(trainer: Trainer, state: State, ids: list[int]) -> Named:
    """All that some of the three clients give back. They take the first training rows."""
    train = trainer.plan.data.train
    batch = batch_rows(trainer.plan.settings.client.batch_size, _MOST_ROWS)
    sizes = np.array([batch + 3, batch + 3, max(2, batch - 1)])
    rows = np.split(np.arange(sizes.sum()) % len(train), sizes.cumsum()[:-1])
    examples = train.take(np.concatenate([rows[i] for i in ids]))
    clients, update = trainer.train_chunk(state, ids, examples, sizes[ids])
    kept = {f"state {name}": value for name, value in clients.state.items()}
    values = update | kept | clients.objective.buffers
    return {name: value.double().reshape(len(ids), -1).clone() for name, value in values.items()}


def _agree(expected: Tensor, actual: Tensor, tolerance: float) -> bool:
    if expected.shape != actual.shape:
        return False
    expected, actual = expected.nan_to_num(0, 0, 0), actual.nan_to_num(0, 0, 0)
    return bool((expected - actual).norm() <= tolerance * expected.norm())
