"""FedBuff: Nguyen et al., Federated Learning with Buffered Asynchronous Aggregation,
AISTATS 2022.
"""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedrun import Cohort, Population, Settings
from fedrun.participation.devices import SimulatedDevices


class _Job(NamedTuple):
    """One client's local training in the simulation. Jobs are ordered by their end."""

    end: float  # the simulated time at which the client finishes
    client: int
    round: int  # the round whose θ the client started from
    steps: int
    arrives: bool


@dataclass
class FedBuff(SimulatedDevices):
    """Trains asynchronously: `concurrency` clients always work, and their updates fill a buffer.

    The server steps when the buffer holds `cohort` updates, at most one per client. Each update is
    multiplied by (1 + staleness)^(−1/2).
    """

    concurrency: int = 100
    sizes: Sequence[int] | None = None

    def memory_needed(self, settings: Settings, start: Tensor, cohort: int) -> dict[str, float]:
        """Estimate the memory for earlier global weights, kept while a client trains from them."""
        working = self.concurrency if self.sizes is None else min(self.concurrency, len(self.sizes))
        # This ratio of the slowest client's time to the mean was fitted to simulated schedules.
        slowest = (1 + math.log(cohort)) * (1 + self.spread / 2)
        copies = round(min(working, settings.rounds, working / cohort * slowest))
        description = f"about {copies:,} earlier models (see participation.concurrency)"
        return {description: copies * start.nbytes}

    def draw(self, population: Population) -> Cohort:
        state = population.state
        clock = float(state.get("clock", 0))
        jobs: list[_Job] = []  # a heap of the running jobs
        if "jobs" in state:
            stored = zip(state["ends"].tolist(), state["jobs"].tolist(), strict=True)
            jobs = [_Job(end, *fields) for end, fields in stored]
        arrived: list[_Job] = []
        failed: list[_Job] = []  # Like the arrived clients, these rest until the next round.
        contacted = 0
        while len(arrived) < population.cohort:
            # Clients that finish at the same moment all report before any of them is replaced.
            if not contacted or not jobs or jobs[0].end > clock:
                contacted += self._start_jobs(population, clock, jobs, arrived + failed)
            if not jobs:
                break
            job = heapq.heappop(jobs)
            clock = job.end
            (arrived if job.arrives else failed).append(job)

        state["clock"] = torch.tensor(clock, dtype=torch.float64)
        state["ends"] = torch.tensor([job.end for job in jobs], dtype=torch.float64)
        state["jobs"] = torch.tensor([job[1:] for job in jobs], dtype=torch.int64)
        ids, rounds, steps, _ = np.array([job[1:] for job in arrived], np.int64).reshape(-1, 4).T
        staleness = population.round - rounds
        weights = population.weights[ids] / np.sqrt(1 + staleness)
        return Cohort(
            ids,
            weights=weights,
            scale=weights.sum() / population.weights[ids].sum() if len(ids) else 1.0,
            steps=steps if self.stragglers else None,
            staleness=staleness,
            pending={job.round for job in jobs if job.arrives},
            clock=clock,
            contacted=contacted,
        )

    def _start_jobs(
        self, population: Population, clock: float, jobs: list[_Job], done: list[_Job]
    ) -> int:
        """Push jobs for random idle clients onto the heap `jobs`, and return how many."""
        taken = np.sort([job.client for job in jobs + done]).astype(np.int64)
        idle = len(population) - len(taken)
        count = min(self.concurrency - len(jobs), idle)
        if count <= 0:
            return 0
        ranks = population.rng.choice(idle, count, replace=False)
        # The r-th idle client's id is r plus the number of taken ids before it.
        ids = ranks + (taken - np.arange(len(taken))).searchsorted(ranks, side="right")
        steps, durations, arrives = self.draw_work(population, ids)
        columns = (clock + durations).tolist(), ids.tolist(), steps.tolist(), arrives.tolist()
        for end, client, job_steps, job_arrives in zip(*columns, strict=True):
            heapq.heappush(jobs, _Job(end, client, population.round, job_steps, job_arrives))
        return count
