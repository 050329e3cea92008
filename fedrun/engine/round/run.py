"""A whole round: the clients train, their updates are combined, and the server steps."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fedrun.contracts.algorithm import Algorithm
from fedrun.contracts.part import Named
from fedrun.contracts.participation import Cohort
from fedrun.contracts.stage import BUFFERS
from fedrun.engine import checks
from fedrun.engine.local.buffers import apply_changes
from fedrun.engine.local.chunk import ChunkTrainer, is_vector
from fedrun.engine.local.read_tracker import ReadTracker
from fedrun.engine.machine.ranks import Ranks
from fedrun.engine.machine.spill import StoreTensor
from fedrun.engine.round.draw import GROUP, CohortSampler, DrawnCohort
from fedrun.engine.round.receive import ReceivedUpdates
from fedrun.engine.round.server import make_server, optimizer_step, server_as_client
from fedrun.engine.round.stages import ClientTensors, StageRunner, Stages
from fedrun.engine.round.sums import squared_norms
from fedrun.engine.round.train import mean_losses, train_clients
from fedrun.engine.state import State, clone_tensors
from fedrun.errors import UsageError
from fedrun.parts.hooks import overrides
from fedrun.support.tags import Metrics
from fedrun.support.usercode import seed_user_code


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
        mean = _scale_vectors(mean, cohort.scale)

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
        if mean:
            tags = {} if self.stages.hiding else received.sums.tags
            new_state, server_metrics, is_delta_used = self._step_server(
                new_state,
                cohort,
                self._pad_local(mean) | tags,
                self._pad_local(population_mean),
                received,
            )
            metrics |= server_metrics
        traffic = received.traffic.totals(cohort, is_delta_used)
        new_state = replace(new_state, traffic=traffic, scored=self._scored_weights(new_state))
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

    def _step_server(
        self,
        state: State,
        cohort: DrawnCohort,
        mean: Named,
        population_mean: Named,
        received: ReceivedUpdates,
    ) -> tuple[State, Metrics, bool]:
        """Ask the algorithm for the server's gradient, and let the server's optimiser step on it.

        Return the new state, the metrics that the algorithm logged, and whether it used "delta".
        """
        settings, algorithm, theta = self.sampler.settings, self.trainer.algorithm, state.weights
        arrived = len(cohort.ids)
        if self.stages.hiding:
            cohort = self.sampler.anonymize(cohort)
        make_client = server_as_client(self.trainer, state, cohort.round)
        server = make_server("algo", settings, cohort, theta, state.server, make_client)
        if algorithm.gathers_updates:
            server.updates = self._for_algorithm(received.rows, cohort.scale)
        if algorithm.sums_by_group:
            means, server.group_shares = received.sums.group_means()
            server.group_means = self._for_algorithm(means, cohort.scale)
        tracker = ReadTracker if server.cohort else _MeanOfNoUpdates
        mean = tracker(mean)
        server.population_mean = population_mean = tracker(population_mean)
        server.usual_cohort = self.sampler.cohort
        seed_user_code(settings, "server", cohort.round)
        with checks.read_only([theta], "server_gradient changed server.start in place."):
            gradient = algorithm.server_gradient(mean, server)
        if getattr(gradient, "shape", None) != theta.shape:
            raise UsageError('server_gradient must return a tensor shaped like mean["delta"].')
        checks.check_only_tensors(server.state, "server.state")
        received.traffic.correct(server, arrived)

        used = mean.read | population_mean.read
        is_delta_used = bool("delta" in used or not used or server.updates or server.group_means)
        changes_delta = self.stages.sending or self.stages.gathering or self.stages.adjusting
        if changes_delta and not is_delta_used:
            self.warn_once(
                f"{type(algorithm).__name__}'s server step uses {' and '.join(sorted(used))}, and "
                "not delta. A stage that changes only delta has no effect on it."
            )
        is_reweighted = cohort.population_shares is not None and not population_mean.read
        if (is_reweighted or self.stages.aggregating) and server.state and self.has_client_state:
            self._warn_of_drifting_state()

        local_parameters = self.trainer.local_parameters  # The server must leave these as they are.
        gradient = local_parameters.pad_local(local_parameters.drop_local(gradient.to(theta)))
        config = algorithm.server_optimizer(cohort.round, settings.server)
        theta, optimizer = optimizer_step(config, theta, gradient, state.optimizer)
        state = replace(state, weights=theta, optimizer=optimizer, server=server.state)
        return state, {tag: float(value) for tag, value in server.log.items()}, is_delta_used

    def _scored_weights(self, state: State) -> Tensor | None:
        algorithm = self.trainer.algorithm
        if not overrides(algorithm, Algorithm, "global_weights"):
            return None
        weights = algorithm.global_weights(state.weights.clone(), clone_tensors(state.server))
        if getattr(weights, "shape", None) != state.weights.shape:
            raise UsageError("global_weights must return a tensor of the shape [parameters].")
        return weights.to(state.weights)

    def _for_algorithm(self, rows: Named, scale: float) -> Named:
        """Treat single updates, or the means of groups, as the cohort's mean is treated."""
        rows = {name: value for name, value in rows.items() if name != BUFFERS}
        return self._pad_local(_scale_vectors(rows, scale))

    def _pad_local(self, mean: Named) -> Named:
        """Give each vector the whole model's size, with zeros for the clients' local parameters."""
        pad = self.trainer.local_parameters.pad_local
        return mean | {name: pad(mean[name]) for name in mean if is_vector(name, mean)}

    def _merge_client_states(self, state: State, on_this_rank: ClientTensors) -> dict[int, Named]:
        if not self.has_client_state:
            return state.clients
        merged = dict(state.clients)
        for (client, name), value in self.ranks.gather_tensors(on_this_rank):
            if value is not on_this_rank.get((client, name)):
                value = self.store_tensor(value)
            merged[client] = merged.get(client, {}) | {name: value}
        return merged

    def _warn_of_drifting_state(self) -> None:
        part, advice = "participation", " Take that mean from server.population_mean."
        if self.stages.aggregating:
            part, advice = "aggregator", ""
        self.warn_once(
            f"The {part} sets its own weights, and server.share goes by server.weighting. "
            f"If {type(self.trainer.algorithm).__name__} keeps the mean of its clients' state on "
            f"the server, the two drift apart.{advice}"
        )


def _scale_vectors(update: Named, scale: float) -> Named:
    if scale == 1:
        return update
    return update | {name: scale * update[name] for name in update if is_vector(name, update)}


class _MeanOfNoUpdates(ReadTracker):
    """The mean that `server_gradient` gets if no update has arrived. A missing value is zero."""

    def __missing__(self, name: str) -> Tensor:
        return self["delta"].new_zeros(())
