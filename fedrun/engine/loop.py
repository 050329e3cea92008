"""The one round loop. Every rank runs it, and every rank reaches the same state."""

import math
import time
from collections.abc import Iterator
from dataclasses import replace

from fedrun.engine.local.optimizers import client_lr
from fedrun.engine.round.draw import GROUP, DrawnCohort
from fedrun.engine.round.step import server_step
from fedrun.engine.round.train import Trained
from fedrun.engine.setup.experiment import Engine, Experiment
from fedrun.engine.state import State
from fedrun.errors import Diverged

Metrics = dict[str, float]

_BLOWN_UP = 1e6  # times the untrained model's loss
_LOSSES = ("train/loss", "val/loss", "test/loss", "personal/loss")


def rounds(experiment: Experiment, engine: Engine) -> Iterator[tuple[State, Metrics]]:
    """Each round's state and metrics, from the engine's state to the last round."""
    settings, state = experiment.settings, engine.state
    if state.round == 0 or state.is_last(settings):
        metrics = _traffic(experiment, state) | _evaluated(experiment, engine, state)
        state = experiment.stopping.judged(state, metrics, was_evaluated=False)
        yield state, metrics

    while not state.is_last(settings):
        began = time.perf_counter()
        members = experiment.sampler.draw(state)
        trained = engine.trainer.train(state, members)
        state = _advanced(state, members, trained)
        state, logged = server_step(experiment, state, members, trained)

        metrics = members.metrics | trained.metrics | logged | _traffic(experiment, state)
        metrics["train/lr"] = client_lr(settings.client, state.round, settings.rounds)
        weight = {"a weight": state.weights.sum().item()}
        _check_sound(experiment, engine, state.round, weight | metrics)
        metrics["time/train_s"] = time.perf_counter() - began
        is_due = state.round % settings.eval.every == 0 or state.round == settings.rounds
        if is_due:
            metrics |= _evaluated(experiment, engine, state)
        state = experiment.stopping.judged(state, metrics, is_due)
        if state.has_stopped and state.round < settings.rounds:  # A last round is scored in full.
            metrics |= _evaluated(experiment, engine, state)
            state = experiment.stopping.judged(state, metrics, is_due)
        yield state, metrics


def _advanced(state: State, members: DrawnCohort, trained: Trained) -> State:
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


def _traffic(experiment: Experiment, state: State) -> Metrics:
    if state.traffic is None and state.round:
        return {}
    up, down = state.traffic if state.traffic and not experiment.algorithm.pools_clients else (0, 0)
    return {"comm/up_bytes": float(up), "comm/down_bytes": float(down)}


def _evaluated(experiment: Experiment, engine: Engine, state: State) -> Metrics:
    began = time.perf_counter()
    metrics = engine.evaluator.measure(state)
    _check_sound(experiment, engine, state.round, metrics)
    return metrics | {"time/eval_s": time.perf_counter() - began}


def _check_sound(experiment: Experiment, engine: Engine, round: int, values: Metrics) -> None:
    """A run has diverged if a value is not finite, or if a loss has blown up."""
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
            if own := experiment.settings.targets:
                advice += f" Or {' or '.join(own)} gives a value that is not finite."
            raise Diverged(f"Diverged in round {round}: {name} is {value}. {advice}")
