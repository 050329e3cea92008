"""A whole round: the clients train, their updates are combined, and the server steps."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch

from fedrun.contracts.part import Named
from fedrun.contracts.participation import Cohort
from fedrun.contracts.stage import BUFFERS
from fedrun.engine.local.buffers import apply_changes
from fedrun.engine.local.chunk import ChunkTrainer
from fedrun.engine.machine.ranks import Ranks
from fedrun.engine.machine.spill import StoreTensor
from fedrun.engine.round.draw import GROUP, CohortSampler, DrawnCohort
from fedrun.engine.round.receive import ReceivedUpdates
from fedrun.engine.round.server import server_as_client
from fedrun.engine.round.server_step import ServerStep
from fedrun.engine.round.stages import ClientTensors, StageRunner, Stages
from fedrun.engine.round.sums import squared_norms
from fedrun.engine.round.train import mean_losses, train_clients
from fedrun.engine.state import State
from fedrun.errors import UsageError
from fedrun.support.tags import Metrics


@dataclass(frozen=True)
class RoundRunner:
    """Runs rounds on one rank. All ranks compute the same new state."""

    trainer: ChunkTrainer
    stages: Stages
    sampler: CohortSampler
    ranks: Ranks
    has_client_state: bool
    store_tensor: StoreTensor
    warn_once: Callable[[str], None]

    def draw(self, state: State) -> DrawnCohort:
        """Return the cohort of the round that follows `state`."""
        return self.sampler.draw(state, self._mean_losses)

    @torch.no_grad()
    def run(self, state: State, cohort: DrawnCohort) -> tuple[State, Metrics]:
        """Return the state after this cohort's round, and the round's metrics."""
        trainer, local_parameters = self.trainer, self.trainer.local_parameters
        stages = self._stage_runner(state, cohort)
        received = ReceivedUpdates(trainer, stages)

        # 1. This rank trains its clients, and adds their updates to running sums.
        for ids, result in train_clients(trainer, self.ranks, state, cohort, stages.relabel):
            received.add(ids, result)

        # 2. The ranks combine all updates into one mean, which the stages may then adjust.
        mean = received.combine(self.ranks)
        metrics = received.metrics()
        if not mean and self.stages.act_on_empty_rounds:
            mean = {"delta": torch.zeros_like(stages.theta)}
        if mean and self.stages.by_group:
            mean = stages.adjust(mean)
            metrics["update/norm"] = squared_norms(mean["delta"]).item() ** 0.5
        stages.record_round(received.steps)
        for server in stages.servers.values():
            metrics |= {tag: float(value) for tag, value in server.log.items()}
        if mean and self.stages.by_group and mean["delta"].sum().isfinite():
            # If a stage has dropped a client that diverged, that client must not end the run.
            metrics = {tag: value for tag, value in metrics.items() if math.isfinite(value)}
        population_mean = received.population_sums.mean or dict(mean)

        # 3. The new state gets the averaged buffers, and whatever the clients and the parts keep.
        buffers = state.buffers
        if BUFFERS in mean:
            sent_buffers = local_parameters.sent_buffers(buffers)
            buffers = buffers | apply_changes(sent_buffers, mean.pop(BUFFERS))
        parts = {group: server.state for group, server in stages.servers.items()}
        broadcast = State(state.round, state.weights, state.buffers, server=state.server)
        new_state = replace(
            state,
            round=cohort.round,
            buffers=buffers,
            clients=self._merge_client_states(state, stages.client_tensors),
            parts=parts | {GROUP: cohort.state},
            past={round: state.past.get(round, broadcast) for round in sorted(cohort.pending)},
        )

        # 4. The server steps on the mean, unless no update has arrived.
        is_delta_used = True
        step = ServerStep(trainer, self.stages, self.sampler, self.has_client_state, self.warn_once)
        if mean:
            new_state, server_metrics, is_delta_used = step.take(
                new_state, cohort, received, mean, population_mean
            )
            metrics |= server_metrics
        traffic = received.traffic.totals(cohort, is_delta_used)
        new_state = replace(new_state, traffic=traffic, scored=step.scored_weights(new_state))
        return new_state, cohort.metrics | metrics

    def _stage_runner(self, state: State, cohort: DrawnCohort) -> StageRunner:
        theta = self.trainer.local_parameters.drop_local(state.weights)
        make_client = server_as_client(self.trainer, state, cohort.round)
        return StageRunner(
            self.stages, self.sampler, state, cohort, theta, self.store_tensor, make_client
        )

    @torch.no_grad()
    def _mean_losses(self, state: State, ids: np.ndarray) -> np.ndarray:
        if self.stages.hiding:
            raise UsageError(
                "The participation asks the clients for their losses, which would reach the "
                f"server without the noise of {self.stages.hiding[0]}=. Drop either."
            )
        asked = self.sampler.accept(state, Cohort(ids))
        relabel = self._stage_runner(state, asked).relabel
        return mean_losses(self.trainer, self.ranks, state, asked, relabel)

    def _merge_client_states(self, state: State, on_this_rank: ClientTensors) -> dict[int, Named]:
        if not self.has_client_state:
            return state.clients
        merged = dict(state.clients)
        for (client, name), value in self.ranks.gather_tensors(on_this_rank):
            if value is not on_this_rank.get((client, name)):
                value = self.store_tensor(value)
            merged[client] = merged.get(client, {}) | {name: value}
        return merged
