"""The server's step: the algorithm's gradient, then the optimiser."""

from dataclasses import replace

import torch
from torch import Tensor

from fedrun.contracts.part import Named
from fedrun.contracts.server import Server
from fedrun.engine import checks
from fedrun.engine.local.traffic import Watched
from fedrun.engine.round.draw import DrawnCohort, expected
from fedrun.engine.round.server import optimizer_step, server_for
from fedrun.engine.round.train import Trained
from fedrun.engine.setup.experiment import Experiment
from fedrun.engine.state import State
from fedrun.errors import UsageError
from fedrun.parts.usercode import seed_own_code


class _Mean(Watched):
    """Where no update has arrived, any value is zero."""

    def __init__(self, values: Named, is_empty: bool) -> None:
        super().__init__(values)
        self._is_empty = is_empty

    def __missing__(self, name: str) -> Tensor:
        if not self._is_empty:
            raise KeyError(name)
        return self["delta"].new_zeros(())

    @property
    def unused(self) -> list[str]:
        """A delta that the server does not step on is only there for the logs."""
        return ["delta"] if self.read and "delta" not in self.read else []


@torch.no_grad()
def server_step(
    experiment: Experiment, state: State, members: DrawnCohort, trained: Trained
) -> tuple[State, dict[str, float]]:
    if not trained.mean:
        return replace(state, traffic=trained.traffic.added_to(state, ())), {}
    settings, theta, local_parameters = (
        experiment.settings,
        state.weights,
        experiment.local_parameters,
    )
    if experiment.stages.hiding:
        members = expected(members, experiment.sampler.cohort, len(experiment.data.sizes))
    server = server_for("algo", settings, members, theta, state.server)
    mean = _Mean(trained.mean, is_empty=not server.cohort)
    population_mean = _Mean(trained.population_mean, is_empty=not server.cohort)
    server.population_mean, server.usual_cohort = population_mean, experiment.sampler.cohort
    seed_own_code(settings, "server", members.round)
    with checks.read_only([theta], "server_gradient changed server.start in place."):
        gradient = experiment.algorithm.server_gradient(mean, server)
    mean.read |= population_mean.read
    is_reweighted = members.population_shares is not None and not population_mean.read
    _warn_of_clashes(experiment, is_reweighted, mean, server)
    if getattr(gradient, "shape", None) != theta.shape:
        raise UsageError('server_gradient must return a tensor shaped like mean["delta"].')
    checks.check_lasting(server.state, "server.state")

    gradient = local_parameters.widened(
        local_parameters.narrowed(gradient.to(theta))
    )  # Local parameters stay as they are.
    config = experiment.algorithm.server_optimizer(members.round, settings.server)
    theta, optimizer = optimizer_step(config, theta, gradient, state.optimizer)
    traffic = trained.traffic.added_to(state, mean.unused)
    stepped = replace(
        state, weights=theta, optimizer=optimizer, server=server.state, traffic=traffic
    )
    return stepped, {tag: float(value) for tag, value in server.log.items()}


def _warn_of_clashes(
    experiment: Experiment, is_reweighted: bool, mean: _Mean, server: Server
) -> None:
    """Combinations that run, and do not do what they seem to."""
    name, stages = type(experiment.algorithm).__name__, experiment.stages
    if (stages.sending or stages.gathering or stages.adjusting) and mean.unused:
        experiment.warn_once(
            f"{name}'s server step uses {' and '.join(sorted(mean.read))}, and not delta. "
            "A stage that changes only delta has no effect on it."
        )
    if (is_reweighted or stages.aggregates) and server.state and experiment.needs.bytes_per_client:
        experiment.warn_once(
            f"The {'aggregator' if stages.aggregates else 'participation'} sets its own weights, "
            "and server.share goes by server.weighting. "
            f"If {name} keeps the mean of its clients' state on the server, the two drift apart."
            + ("" if stages.aggregates else " Take that mean from server.population_mean.")
        )
