"""The end of a round: the algorithm turns the received updates into the server's step."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from fedrun.contracts.algorithm import Algorithm
from fedrun.contracts.part import Named
from fedrun.contracts.stage import BUFFERS
from fedrun.engine import checks
from fedrun.engine.local.chunk import ChunkTrainer, is_vector
from fedrun.engine.local.read_tracker import ReadTracker
from fedrun.engine.round.draw import CohortSampler, DrawnCohort
from fedrun.engine.round.receive import ReceivedUpdates
from fedrun.engine.round.server import make_server, optimizer_step, server_as_client
from fedrun.engine.round.stages import Stages
from fedrun.engine.state import State, clone_tensors
from fedrun.errors import UsageError
from fedrun.parts.hooks import overrides
from fedrun.support.tags import Metrics
from fedrun.support.usercode import seed_user_code


@dataclass(frozen=True)
class ServerStep:
    trainer: ChunkTrainer
    stages: Stages
    sampler: CohortSampler
    has_client_state: bool
    warn_once: Callable[[str], None]

    def take(
        self,
        state: State,
        cohort: DrawnCohort,
        received: ReceivedUpdates,
        mean: Named,
        population_mean: Named,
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
        tags = {} if self.stages.hiding else received.sums.tags
        mean = tracker(self._for_algorithm(mean, cohort.scale) | tags)
        server.population_mean = population_mean = tracker(self._pad_local(population_mean))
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

    def scored_weights(self, state: State) -> Tensor | None:
        """Return the global model's weights, or None if they are θ."""
        algorithm = self.trainer.algorithm
        if not overrides(algorithm, Algorithm, "global_weights"):
            return None
        weights = algorithm.global_weights(state.weights.clone(), clone_tensors(state.server))
        if getattr(weights, "shape", None) != state.weights.shape:
            raise UsageError("global_weights must return a tensor of the shape [parameters].")
        return weights.to(state.weights)

    def _for_algorithm(self, update: Named, scale: float) -> Named:
        """Drop the buffers, and multiply the vectors by the participation's `scale`."""
        update = {name: value for name, value in update.items() if name != BUFFERS}
        if scale != 1:
            update |= {name: scale * update[name] for name in update if is_vector(name, update)}
        return self._pad_local(update)

    def _pad_local(self, update: Named) -> Named:
        """Give each vector the whole model's size, with zeros for the clients' local parameters."""
        pad = self.trainer.local_parameters.pad_local
        return update | {name: pad(update[name]) for name in update if is_vector(name, update)}

    def _warn_of_drifting_state(self) -> None:
        part, advice = "participation", " Take that mean from server.population_mean."
        if self.stages.aggregating:
            part, advice = "aggregator", ""
        self.warn_once(
            f"The {part} sets its own weights, and server.share goes by server.weighting. "
            f"If {type(self.trainer.algorithm).__name__} keeps the mean of its clients' state on "
            f"the server, the two drift apart.{advice}"
        )


class _MeanOfNoUpdates(ReadTracker):
    """The mean that `server_gradient` gets if no update has arrived. A missing value is zero."""

    def __missing__(self, name: str) -> Tensor:
        return self["delta"].new_zeros(())
