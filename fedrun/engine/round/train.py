"""Training a cohort: this rank's chunks, then the stages, up to what reaches the server."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from fedrun.contracts.part import Named
from fedrun.contracts.stage import BUFFERS
from fedrun.engine.local.batches import Work
from fedrun.engine.local.buffers import changed
from fedrun.engine.local.chunk import Chunk, ChunkTrainer, is_vector
from fedrun.engine.local.clients import OutOfStep
from fedrun.engine.local.local_parameters import LocalParameters
from fedrun.engine.local.plan import share_of
from fedrun.engine.local.traffic import Traffic
from fedrun.engine.machine.ranks import Ranks
from fedrun.engine.machine.spill import StoreTensor
from fedrun.engine.round.arrivals import Arrivals
from fedrun.engine.round.draw import DrawnCohort
from fedrun.engine.round.stages import Pipeline, Stages
from fedrun.engine.round.sums import squared_norms
from fedrun.engine.state import State


@dataclass(frozen=True)
class Trained:
    """What reaches the server."""

    mean: Named  # of each value that the algorithm returned; empty if there is nothing to step on
    population_mean: Named  # see `Server`
    buffers: Named
    clients: dict[int, Named]  # all that the cohort's clients now keep
    stage_states: dict[str, Named]
    metrics: dict[str, float]
    traffic: Traffic


@dataclass(frozen=True)
class Trainer:
    chunks: ChunkTrainer
    stages: Stages
    local_parameters: LocalParameters
    sizes: np.ndarray  # of all clients, as the task counts them
    ranks: Ranks
    has_client_state: bool
    keep: StoreTensor

    @torch.no_grad()
    def train(self, state: State, members: DrawnCohort) -> Trained:
        plan, theta = self.chunks.plan, self.local_parameters.narrowed(state.weights)
        pipeline = Pipeline(
            plan.settings,
            self.stages,
            state,
            start=theta,
            members=members,
            sizes=self.sizes,
            keep=self.keep,
        )
        arrivals = Arrivals(members, pipeline, plan.network.inputs, self.keep)
        for start, work in self._own_work(state, members):
            for ids, chunk in self._trained(start, work, pipeline):
                arrivals.add(ids, chunk)
        mean = arrivals.joined(self.ranks)
        if not mean and self.stages.act_on_empty_rounds:
            mean = {"delta": torch.zeros_like(theta)}

        metrics, buffers = arrivals.metrics(), state.buffers
        if mean and self.stages.by_group:
            mean = pipeline.adjusted(mean)
            metrics["update/norm"] = squared_norms(mean["delta"]).item() ** 0.5
        population_mean = arrivals.population_mean or dict(mean)
        if members.scale != 1:
            mean |= {name: members.scale * mean[name] for name in mean if is_vector(name, mean)}
        if BUFFERS in mean:
            buffers = buffers | changed(
                self.local_parameters.sent_buffers(buffers), mean.pop(BUFFERS)
            )
        for server in pipeline.servers.values():
            metrics |= {tag: float(value) for tag, value in server.log.items()}
        if self.stages.by_group and mean and mean["delta"].sum().isfinite():
            # A stage has dropped a client that diverged, which these would still show.
            metrics = {tag: value for tag, value in metrics.items() if math.isfinite(value)}
        model_bytes = sum(
            own.nbytes for own in [theta, *self.local_parameters.sent_buffers(buffers).values()]
        )
        down = members.contacted * (model_bytes + arrivals.sums.state_bytes)
        return Trained(
            mean=self._widened(mean) | ({} if self.stages.hiding else arrivals.sums.tags),
            population_mean=self._widened(population_mean),
            buffers=buffers,
            clients=self._client_states(state, arrivals.client_states, pipeline.client_states),
            stage_states={group: server.state for group, server in pipeline.servers.items()},
            metrics=metrics,
            traffic=Traffic(arrivals.sums.up_bytes, down),
        )

    def _trained(
        self, start: State, work: Work, pipeline: Pipeline
    ) -> Iterator[tuple[Sequence[int], Chunk]]:
        examples = self.chunks.examples_of(work.ids)
        try:
            chunk = self.chunks.train(start, work, examples, pipeline.relabel)
        except OutOfStep as split:
            for part in split.parts:
                yield from self._trained(start, part, pipeline)
        else:
            yield work.ids, chunk

    def _widened(self, mean: Named) -> Named:
        vectors = [name for name in mean if is_vector(name, mean)]
        return mean | {name: self.local_parameters.widened(mean[name]) for name in vectors}

    def _client_states(self, state: State, *changes: dict[int, Named]) -> dict[int, Named]:
        """From the changes that each rank has seen."""
        if not self.has_client_state:
            return {}
        own = {
            (client, name): value
            for by_client in changes
            for client, values in by_client.items()
            for name, value in values.items()
        }
        merged: dict[int, Named] = {}
        for (client, name), value in self.ranks.each_rank(own):
            is_kept = value is own.get((client, name))
            before = merged.get(client, state.clients.get(client, {}))
            merged[client] = before | {name: value if is_kept else self.keep(value)}
        return merged

    def _own_work(self, state: State, members: DrawnCohort) -> Iterator[tuple[State, Work]]:
        """This rank's chunks, each with the state that its clients start from."""
        plan, sizes = self.chunks.plan, self.chunks.plan.data.sizes
        order = np.argsort(-sizes[members.ids], kind="stable")
        by_steps = members.is_cut_short or plan.settings.client.steps_per_epoch
        cost = members.steps if by_steps else sizes[members.ids]
        own = share_of(self.ranks.rank, self.ranks.size, order.tolist(), cost[order])

        for round in sorted(set(members.started[own].tolist())):
            then = state.past.get(round, state)
            start = replace(state, weights=then.weights, buffers=then.buffers, server=then.server)
            ids = [int(members.ids[place]) for place in own if members.started[place] == round]
            for chunk in plan.chunks(ids):
                steps = members.steps[members.places(chunk)] if members.is_cut_short else None
                yield start, Work(members.round, chunk, sizes[chunk], steps)
