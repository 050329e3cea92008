"""The one round loop. Every rank runs it, and every rank reaches the same state."""

import math
import time
from collections.abc import Iterator
from dataclasses import replace

import torch

from fedrun.engine import checks
from fedrun.engine.cohort import Trained
from fedrun.engine.local.optimizers import client_lr
from fedrun.engine.members import GROUP, Members
from fedrun.engine.server import optimizer_step, server_for
from fedrun.engine.setup import Engine, Experiment
from fedrun.engine.state import State
from fedrun.errors import Diverged, UsageError
from fedrun.parts.usercode import seed_own_code

Metrics = dict[str, float]


def rounds(experiment: Experiment, engine: Engine) -> Iterator[tuple[State, Metrics]]:
    """Each round's state and metrics, from the engine's state to the last round."""
    settings, state = experiment.settings, engine.state
    if state.round in (0, settings.rounds):
        yield state, _evaluated(engine, state)

    while state.round < settings.rounds:
        began = time.perf_counter()
        members = experiment.roster.draw(state)
        trained = engine.trainer.train(state, members)
        state = _advanced(state, members, trained)
        state, logged = _server_step(experiment, state, members, trained)

        metrics = members.metrics | trained.metrics | logged
        metrics["train/lr"] = client_lr(settings.client, state.round, settings.rounds)
        _check_finite(state.round, {"a weight": state.weights.sum().item(), **metrics})
        metrics["time/train_s"] = time.perf_counter() - began
        if engine.evaluator.is_due(state.round):
            metrics |= _evaluated(engine, state)
        yield state, metrics


def _advanced(state: State, members: Members, trained: Trained) -> State:
    """The next round's state, but for the server's step."""
    sent_now = State(state.round, state.weights, state.buffers, server=state.server)
    return replace(
        state,
        round=members.round,
        buffers=trained.buffers,
        clients=state.clients | trained.clients,
        parts=trained.stage_states | {GROUP: members.state},
        past={round: state.past.get(round, sent_now) for round in sorted(members.pending)},
    )


@torch.no_grad()
def _server_step(
    experiment: Experiment, state: State, members: Members, trained: Trained
) -> tuple[State, Metrics]:
    if not trained.mean:
        return state, {}
    settings, theta, kept = experiment.settings, state.weights, experiment.kept
    server = server_for("algo", settings, members, theta, state.server)
    seed_own_code(settings, "server", members.round)
    with checks.read_only([theta], "server_gradient changed server.start in place."):
        gradient = experiment.algorithm.server_gradient(trained.mean, server)
    if getattr(gradient, "shape", None) != theta.shape:
        raise UsageError('server_gradient must return a tensor shaped like mean["delta"].')
    checks.check_lasting(server.state, "server.state")

    gradient = kept.widened(kept.narrowed(gradient.to(theta)))  # Local parameters stay as they are.
    theta, optimizer = optimizer_step(settings.server, theta, gradient, state.optimizer)
    stepped = replace(state, weights=theta, optimizer=optimizer, server=server.state)
    return stepped, {tag: float(value) for tag, value in server.log.items()}


def _evaluated(engine: Engine, state: State) -> Metrics:
    began = time.perf_counter()
    metrics = engine.evaluator.measure(state)
    _check_finite(state.round, metrics)
    return metrics | {"time/eval_s": time.perf_counter() - began}


def _check_finite(round: int, values: Metrics) -> None:
    for name, value in values.items():
        if not math.isfinite(value):
            raise Diverged(
                f"Diverged in round {round}: {name} is {value}. "
                "Lower client.lr or server.lr, or set client.clip_norm."
            )
