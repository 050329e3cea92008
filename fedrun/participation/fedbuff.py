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

from fedrun import Cohort, Population, Settings
from fedrun.participation.devices import Devices


class _Job(NamedTuple):
    end: float  # in simulated seconds
    client: int
    round: int  # whose θ it has
    steps: int
    arrives: bool


@dataclass
class FedBuff(Devices):
    """`concurrency` clients are always at work, and the server steps when `cohort` updates have
    arrived, each multiplied by (1 + staleness)^(−1/2). A client is in the buffer at most once.
    """

    concurrency: int = 100
    sizes: Sequence[int] | None = None

    def memory_needed(
        self, settings: Settings, start: torch.Tensor, cohort: int
    ) -> dict[str, float]:
        """A round's θ is kept until the slowest of the clients that it was sent to has reported."""
        working = self.concurrency if self.sizes is None else min(self.concurrency, len(self.sizes))
        # A fit to simulated schedules. The slowest takes so many times the mean.
        slowest = (1 + math.log(cohort)) * (1 + self.spread / 2)
        copies = round(min(working, settings.rounds, working / cohort * slowest))
        what = f"about {copies:,} earlier models (see participation.concurrency)"
        return {what: copies * start.nbytes}

    def draw(self, population: Population) -> Cohort:
        state = population.state
        clock, jobs = float(state.get("clock", 0)), self._restored(state)
        arrived: list[_Job] = []
        failed: list[_Job] = []  # They wait for the next round, as those in the buffer do.
        contacted = 0
        while len(arrived) < population.cohort:
            # Clients that end at one moment all report before any is replaced.
            if not contacted or not jobs or jobs[0].end > clock:
                contacted += self._start(population, clock, jobs, arrived + failed)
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

    def _start(
        self, population: Population, clock: float, jobs: list[_Job], done: list[_Job]
    ) -> int:
        """Put idle clients to work. Returns how many."""
        taken = np.sort([job.client for job in jobs + done]).astype(np.int64)
        idle = len(population) - len(taken)
        count = min(self.concurrency - len(jobs), idle)
        if count <= 0:
            return 0
        places = population.rng.choice(idle, count, replace=False)
        ids = places + (taken - np.arange(len(taken))).searchsorted(places, side="right")
        steps, arrives = self.effort(population, ids)
        ends = clock + self.seconds(ids, steps)
        for end, client, own, does_arrive in zip(ends, ids, steps, arrives, strict=True):
            job = _Job(float(end), int(client), population.round, int(own), bool(does_arrive))
            heapq.heappush(jobs, job)
        return count

    def _restored(self, state: dict[str, torch.Tensor]) -> list[_Job]:
        ends, rest = (state[name].tolist() if name in state else [] for name in ("ends", "jobs"))
        return [_Job(end, *own) for end, own in zip(ends, rest, strict=True)]
