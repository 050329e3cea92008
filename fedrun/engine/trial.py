"""The user's own code is batched only after a trial shows that batching changes nothing."""

import warnings

import numpy as np
import torch
from torch import Tensor

from fedrun.engine.batches import batch_rows
from fedrun.engine.state import State
from fedrun.engine.trainer import Trainer

_MOST_ROWS = 128


def try_batching(trainer: Trainer, state: State) -> None:
    """Train three small clients alone and together, and restrict the plan until they agree."""
    plan = trainer.plan
    if plan.at_once(int(plan.data.sizes.min())) == 1:
        return
    batch = batch_rows(plan.settings.client.batch_size, _MOST_ROWS)
    sizes = np.array([batch + 3, batch + 3, max(2, batch - 1)])
    starts = sizes.cumsum() - sizes
    rows = np.arange(sizes.sum()) % len(plan.data.train)

    def outcome(ids: list[int]) -> dict[str, Tensor]:
        own = np.concatenate([rows[starts[i] : starts[i] + sizes[i]] for i in ids])
        clients, update = trainer.train_chunk(state, ids, plan.data.train.take(own), sizes[ids])
        kept = {f"state {name}": value for name, value in clients.state.items()}
        values = update | kept | clients.objective.buffers
        return {name: value.double().reshape(len(ids), -1) for name, value in values.items()}

    # Subspaces differ from client to client, and here their coordinates must be comparable.
    why_dense, plan.why_dense = plan.why_dense, "trial"
    alone = [outcome([i]) for i in range(3)]
    tolerance = {"fp64": 1e-7, "fp32": 1e-3}.get(plan.settings.precision, 5e-2)
    for padded in (True, False) if plan.padded else (False,):
        plan.padded = padded
        try:
            with warnings.catch_warnings(action="ignore"):
                together = outcome([0, 1, 2])
        except Exception as error:  # The same code has just run alone, so batching is the cause.
            plan.why_alone = f"the code cannot be batched: {str(error).splitlines()[0][:90]}"
            break
        if all(_agree(torch.cat([a[k] for a in alone]), together[k], tolerance) for k in together):
            plan.why_alone = ""
            break
        plan.why_alone = "batched, the code gives other results"
    plan.why_dense = why_dense


def _agree(expected: Tensor, actual: Tensor, tolerance: float) -> bool:
    if expected.shape != actual.shape:
        return False
    expected, actual = expected.nan_to_num(0, 0, 0), actual.nan_to_num(0, 0, 0)
    return bool((expected - actual).norm() <= tolerance * expected.norm())
