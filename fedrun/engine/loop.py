"""The one round loop. Every rank runs it, and every rank reaches the same state."""

import math
import time
from collections.abc import Iterator

import torch

from fedrun.algorithms.base import Server
from fedrun.engine.cohort import Trained
from fedrun.engine.server import client_lr, server_step
from fedrun.engine.setup import Engine, Experiment
from fedrun.engine.state import State
from fedrun.errors import Diverged, UsageError
from fedrun.support import seeds

Metrics = dict[str, float]


def rounds(experiment: Experiment, engine: Engine) -> Iterator[tuple[State, Metrics]]:
    """Each round's state and metrics, from the engine's state to the last round."""
    settings, state = experiment.settings, engine.state
    if state.round in (0, settings.rounds):
        yield state, _evaluated(engine, state)

    for number in range(state.round + 1, settings.rounds + 1):
        began = time.perf_counter()
        trained = engine.trainer.train(state, experiment.draw_cohort(number))
        state, logged = _server_round(experiment, state, trained)
        metrics = trained.metrics | logged
        metrics["train/lr"] = client_lr(settings.client, number, settings.rounds)
        _check_finite(number, {"a weight": state.weights.sum().item(), **metrics})
        metrics["time/train_s"] = time.perf_counter() - began
        if engine.evaluator.is_due(number):
            metrics |= _evaluated(engine, state)
        yield state, metrics


@torch.no_grad()
def _server_round(experiment: Experiment, state: State, trained: Trained) -> tuple[State, Metrics]:
    settings = experiment.settings
    server = Server(state.round + 1, trained.share, {k: v.clone() for k, v in state.server.items()})
    if settings.targets:
        seeds.seed_globally(settings.seed, "server", server.round)
    gradient = experiment.algorithm.server_gradient(trained.mean, server)
    if getattr(gradient, "shape", None) != state.weights.shape:
        raise UsageError('server_gradient must return a tensor shaped like mean["delta"].')
    for name in (name for name, value in server.state.items() if not torch.is_tensor(value)):
        raise UsageError(
            f"server.state['{name}'] must be a tensor, so that it can be checkpointed."
        )

    gradient = gradient.to(state.weights.dtype)
    weights, optimizer = server_step(settings.server, state.weights, gradient, state.optimizer)
    clients = state.clients | trained.clients
    after = State(server.round, weights, trained.buffers, optimizer, server.state, clients)
    return after, {tag: float(value) for tag, value in server.log.items()}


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
