"""The training loop. Every rank runs it, and every rank reaches the same state."""

import math
import time
from collections.abc import Iterator

from fedrun.engine.local.optimizers import client_lr
from fedrun.engine.setup.engine import Engine
from fedrun.engine.setup.experiment import Experiment
from fedrun.engine.state import State
from fedrun.errors import Diverged
from fedrun.support.tags import Metrics

_BLOWN_UP = 1e6  # times the untrained model's loss
_LOSSES = ("train/loss", "val/loss", "test/loss", "personal/loss")


def run_rounds(experiment: Experiment, engine: Engine) -> Iterator[tuple[State, Metrics]]:
    """Train from the engine's state to the last round, and yield each round's state and metrics."""
    settings, state = experiment.settings, engine.state
    if state.round == 0 or state.is_last(settings):
        metrics = _traffic_metrics(experiment, state) | _evaluate(experiment, engine, state)
        state = experiment.stopping.record_round(state, metrics, was_evaluated=False)
        yield state, metrics

    while not state.is_last(settings):
        began = time.perf_counter()
        cohort = engine.runner.draw(state)
        state, metrics = engine.runner.run(state, cohort)

        metrics |= _traffic_metrics(experiment, state)
        metrics["train/lr"] = client_lr(settings.client, state.round, settings.rounds)
        weight = {"a weight": state.weights.sum().item()}
        _check_divergence(experiment, engine, state.round, weight | metrics)
        metrics["time/train_s"] = time.perf_counter() - began
        is_due = state.round % settings.eval.every == 0 or state.round == settings.rounds
        if is_due:
            metrics |= _evaluate(experiment, engine, state)
        state = experiment.stopping.record_round(state, metrics, is_due)
        if state.has_stopped and state.round < settings.rounds:  # A last round is scored in full.
            metrics |= _evaluate(experiment, engine, state)
            state = experiment.stopping.record_round(state, metrics, is_due)
        yield state, metrics


def _traffic_metrics(experiment: Experiment, state: State) -> Metrics:
    if state.traffic is None and state.round:
        return {}
    up, down = state.traffic if state.traffic and not experiment.algorithm.pools_clients else (0, 0)
    return {"comm/up_bytes": float(up), "comm/down_bytes": float(down)}


def _evaluate(experiment: Experiment, engine: Engine, state: State) -> Metrics:
    began = time.perf_counter()
    metrics = engine.evaluator.measure(state)
    _check_divergence(experiment, engine, state.round, metrics)
    return metrics | {"time/eval_s": time.perf_counter() - began}


def _check_divergence(experiment: Experiment, engine: Engine, round: int, values: Metrics) -> None:
    """Raise `Diverged` if a value is not finite, or a loss is a million times what it began as."""
    advice = "Lower client.lr or server.lr, or set client.clip_norm."
    for name, value in values.items():
        if name in _LOSSES and _BLOWN_UP < value < math.inf:
            first = engine.evaluator.first_loss(experiment.initial)
            if value > _BLOWN_UP * first:
                raise Diverged(
                    f"Diverged in round {round}: {name} is {value:.3g}, and the untrained model's "
                    f"loss is {first:.3g}. {advice}"
                )
        if not math.isfinite(value):
            if (loader := engine.runner.trainer.plan.loader) and loader.not_finite:
                advice = f"The data holds NaN or infinity, in {loader.not_finite}."
            elif user_code := experiment.settings.targets:
                advice += f" Or {' or '.join(user_code)} gives a value that is not finite."
            raise Diverged(f"Diverged in round {round}: {name} is {value}. {advice}")
