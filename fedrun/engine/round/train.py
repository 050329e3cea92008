"""Sharing a cohort out among the ranks, and training this rank's clients chunk by chunk."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from fedrun.engine.local.batches import ChunkWork, Relabel
from fedrun.engine.local.chunk import ChunkResult, ChunkTrainer
from fedrun.engine.local.clients import UnequalSteps
from fedrun.engine.machine.ranks import Ranks
from fedrun.engine.round.draw import DrawnCohort
from fedrun.engine.state import State
from fedrun.support import round_progress


def train_clients(
    trainer: ChunkTrainer, ranks: Ranks, state: State, cohort: DrawnCohort, relabel: Relabel | None
) -> Iterator[tuple[Sequence[int], ChunkResult]]:
    """Train this rank's share of the cohort, and yield each chunk's client ids and result."""
    plan, sizes = trainer.plan, trainer.plan.data.sizes
    largest_first = np.argsort(-sizes[cohort.ids], kind="stable")
    limits = cohort.step_limits
    has_fixed_steps = limits is not None or plan.settings.client.steps_per_epoch
    costs = cohort.steps if has_fixed_steps else sizes[cohort.ids]
    positions = clients_of_rank(ranks.rank, ranks.size, largest_first, costs[largest_first])

    done, all_steps = 0, max(int(cohort.steps[positions].sum()), 1)

    # A stale client starts from what the server broadcast in an earlier round.
    for round in sorted(set(cohort.start_rounds[positions].tolist())):
        past = state.past.get(round, state)
        start = replace(state, weights=past.weights, buffers=past.buffers, server=past.server)
        clients = [int(cohort.ids[i]) for i in positions if cohort.start_rounds[i] == round]
        for ids in plan.chunks(clients):
            in_cohort = cohort.positions(ids)
            steps = None if limits is None else limits[in_cohort]
            work = ChunkWork(cohort.round, ids, sizes[ids], steps)
            planned = cohort.steps[in_cohort]
            before, done = done, done + int(planned.sum())
            round_progress.begin_training(
                int(planned.max()), (before / all_steps, done / all_steps)
            )
            yield from _train_chunk(trainer, start, work, relabel)


def clients_of_rank(rank: int, ranks: int, clients: np.ndarray, costs: np.ndarray) -> list[int]:
    """Give each client in turn to the rank with the least work, and return those of `rank`."""
    loads = [0] * ranks
    assigned = []
    for client, cost in zip(clients.tolist(), costs.tolist(), strict=True):
        least_loaded = loads.index(min(loads))
        loads[least_loaded] += cost
        if least_loaded == rank:
            assigned.append(client)
    return assigned


def mean_losses(
    trainer: ChunkTrainer, ranks: Ranks, state: State, cohort: DrawnCohort, relabel: Relabel
) -> np.ndarray:
    """Return the mean loss that each client of the cohort has at θ. The ranks share the work."""
    sizes, losses = trainer.plan.data.sizes, np.zeros(len(cohort.ids))
    largest_first = sorted(cohort.ids.tolist(), key=lambda client: -sizes[client])
    dense = replace(trainer, plan=replace(trainer.plan, why_no_subspace="evaluating"))
    for ids in dense.plan.chunks(largest_first[ranks.rank :: ranks.size]):
        work = ChunkWork(cohort.round, ids, sizes[ids])
        clients = dense.make_clients(state, work, trainer.examples_of(ids), relabel)
        losses[cohort.positions(ids)] = clients.mean_loss().flatten().cpu().numpy()
    return np.sum(ranks.gather(losses), axis=0)


def _train_chunk(
    trainer: ChunkTrainer, start: State, work: ChunkWork, relabel: Relabel | None
) -> Iterator[tuple[Sequence[int], ChunkResult]]:
    """Train one chunk. If its clients cannot take their steps together, train it in pieces."""
    try:
        result = trainer.train(start, work, trainer.examples_of(work.ids), relabel)
    except UnequalSteps as split:
        for part in split.parts:
            yield from _train_chunk(trainer, start, part, relabel)
    else:
        yield work.ids, result
