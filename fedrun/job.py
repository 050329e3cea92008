"""One run from its folder to its result: check, restore, train, record."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, chdir, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedrun import console, signals, usercode, worker
from fedrun.analysis import figures, observer_for
from fedrun.analysis.observer import Observer
from fedrun.config import values
from fedrun.engine import hardware
from fedrun.engine.ranks import Ranks, started
from fedrun.engine.state import State
from fedrun.errors import Diverged, FedrunError, UsageError
from fedrun.experiment import Engine, Experiment
from fedrun.runner import rounds
from fedrun.runs import checkpoint, start
from fedrun.runs import folder as files
from fedrun.runs.checkpoint import Checkpoint
from fedrun.runs.files import locked, write_atomically, write_json, writing
from fedrun.runs.folder import Job, Result, shown
from fedrun.runs.recorder import Recorder

_HEADLINES = ("train/loss", "test/loss", "test/macro_f1", "optimum/distance", "ntk/error")


def train(job: Job, ranks: Ranks | None = None, slot: int = 0, slots: int = 1) -> Result:
    """Start or continue the job. `ranks` are torchrun's; `slots` jobs share this machine."""
    settings, folder = job.settings, job.folder
    with ExitStack() as stack:
        stack.enter_context(signals.interruptible())
        stack.enter_context(locked(folder))
        stack.enter_context(chdir(job.workdir if job.workdir.is_dir() else Path.cwd()))
        stack.enter_context(torch.random.fork_rng(devices=[]))
        allowance = hardware.allowance(settings, slot, slots)
        code = {k: v for target in settings.targets for k, v in usercode.sources(target).items()}
        old = start.checked_record(job, code)
        experiment = Experiment(settings)
        start.check_data(job, old, experiment.data.fingerprints)
        if files.is_finished(job):
            console.say(f"{shown(folder)} is already finished. A higher rounds= extends it.")
            return Result(folder, "finished", files.read_metrics(folder)[0])

        network = experiment.network
        observer = observer_for(settings, experiment.data, network.module)
        initial = network.initial.stored(network.layout)
        begin, origin = start.starting_point(job, old, experiment.data.fingerprints, initial)
        processes = ranks.local_size if ranks else experiment.workers(allowance)
        experiment.check_memory(allowance, processes)
        order = worker.Order(settings, begin.state, str(Path.cwd()), None if ranks else allowance)
        ranks = ranks or stack.enter_context(started(processes))
        stack.enter_context(_leading(ranks, order, experiment))
        engine = stack.enter_context(experiment.engine(allowance, ranks, begin.state))

        console.fields(experiment.header(engine) | observer.header)
        for warning in _warnings(job, experiment, engine, old):
            console.warn(warning)
        if begin.history:
            console.say(f"Going on from round {engine.state.round}.")
        record = start.new_record(job, old, code, experiment.data.fingerprints, engine.placement)
        with signals.uninterrupted():
            _write_setup(job, experiment, record | {"origin": origin}, code)
            if begin.history and not (folder / checkpoint.LATEST).exists():
                checkpoint.save(folder, begin, network.state_dict(engine.state))
        record |= {"origin": origin, "round": engine.state.round}
        history = _record_rounds(job, experiment, engine, observer, record, begin)
    return Result(folder, "finished", history)


@contextmanager
def _leading(ranks: Ranks, order: worker.Order, experiment: Experiment) -> Iterator[None]:
    ranks.broadcast(order)
    try:
        worker.agree(ranks, experiment)
        yield
    except BaseException as error:
        ranks.in_step = isinstance(error, Diverged)  # which every rank sees in the same round
        raise


def _record_rounds(
    job: Job,
    experiment: Experiment,
    engine: Engine,
    observer: Observer,
    record: dict[str, Any],
    begin: Checkpoint,
) -> files.History:
    settings, network = job.settings, experiment.network
    history = [
        {k: v for k, v in row.items() if not k.startswith("final/")} for row in begin.history
    ]
    # The runner measures a first or last round again; what else its row held is kept.
    carried = history.pop() if history and engine.state.round in (0, settings.rounds) else {}
    before, unsaved = engine.state, False
    attributes = repr(vars(experiment.algorithm))

    def save(state: State) -> None:
        nonlocal unsaved
        began = time.monotonic()
        recorder.save(state.stored(network.layout), network.state_dict(state), began)
        unsaved = False

    with closing(Recorder(job.folder, record, history, settings.checkpoint.every)) as recorder:
        try:
            _open_dashboard(recorder, job, experiment, observer)
            with console.progress("round", settings.rounds, before.round) as show:
                latest: dict[str, Any] = {}
                for state, metrics in rounds(experiment, engine):
                    if not carried:
                        old, new = (network.layout.views(s.weights) for s in (before, state))
                        observed = observer.measure(state.round, old, new, history)
                        metrics |= {k: v for k, v in observed.items() if math.isfinite(v)}
                    with signals.uninterrupted():
                        recorder.log({"round": state.round, **carried, **metrics})
                        before, unsaved, carried = state, True, {}
                        if state.round == settings.rounds or recorder.is_checkpoint_due(
                            state.round
                        ):
                            save(state)
                    latest |= history[-1]
                    if state.round < settings.rounds:
                        show(state.round, _headline(latest))
                    if state.round == engine.state.round + 1:
                        _warn_if_stateful(experiment, attributes)
            with writing(job.folder):
                pictures = figures.of_test(experiment.data, engine.evaluator.test_counts)
                for tag, figure in (pictures | observer.figures(history)).items():
                    recorder.board.picture(tag, settings.rounds, figure)
            recorder.set_status("finished")
        except BaseException as error:
            with signals.uninterrupted(), suppress(UsageError):  # A full disk fails again here.
                try:
                    if unsaved:
                        save(before)
                finally:
                    recorder.set_status(*_ending(error))
            raise
    console.say(f"round {settings.rounds:,}/{settings.rounds:,}  {_headline(latest)}")
    if remark := observer.conclusion(history):
        console.say(remark)
    return history


def _ending(error: BaseException) -> tuple[str, str | None]:
    if isinstance(error, KeyboardInterrupt | SystemExit):
        return "interrupted", None
    message = str(error) if isinstance(error, FedrunError) else repr(error)
    return "diverged" if isinstance(error, Diverged) else "failed", message


def _headline(latest: dict[str, Any]) -> str:
    phase = {0: ["burn-in"], 1: ["sampling"]}.get(round(latest.get("fedpa/sampling", -1)), [])
    return "  ".join(phase + [f"{tag} {latest[tag]:.4g}" for tag in _HEADLINES if tag in latest])


def _warnings(job: Job, experiment: Experiment, engine: Engine, old: dict | None) -> list[str]:
    warnings = list(experiment.warnings)
    in_use = values.used(replace(job.settings, partition=experiment.data.partition))
    typed = (override.partition("=")[0].lstrip("+") for override in job.overrides)
    if unused := [key for key in typed if key in values.FIELDS and key not in in_use]:
        warnings.append(
            f"Unused with this algorithm, data, partition and model: {', '.join(unused)}."
        )
    if not experiment.data.held_out:
        warnings.append("There is no test split, so no test/ tags. Set data.test_fraction.")
    changes = [
        f"{key} was {old[key]}" for key, now in engine.placement.items() if old and old[key] != now
    ]
    if old and old["versions"]["torch"] != files.environment()["versions"]["torch"]:
        changes.append(f"torch was {old['versions']['torch']}")
    if changes:
        warnings.append(f"Rounding will differ from an unbroken run's: {'; '.join(changes)}.")
    return warnings


def _warn_if_stateful(experiment: Experiment, attributes: str) -> None:
    if repr(vars(experiment.algorithm)) != attributes:
        console.warn(
            "The algorithm changes its own attributes. They are not checkpointed or shared between "
            "workers, so results may depend on both. Use client_state and server.state."
        )


def _write_setup(
    job: Job, experiment: Experiment, record: dict[str, Any], code: dict[str, str]
) -> None:
    folder, data = job.folder, experiment.data
    write_json(folder / files.RECORD, record)
    write_json(folder / files.CODE, {"sources": code})
    files.write_config(folder, job.settings)
    write_json(folder / "preparation.json", data.preparation)
    if data.indices is not None:
        arrays: dict[str, Any] = {f"{name}_rows": rows for name, rows in data.source_rows.items()}
        arrays |= {"indices": data.indices, "offsets": data.offsets, "format": files.FORMAT}
        write_atomically(folder / "partition.npz", lambda file: np.savez(file, **arrays))


def _open_dashboard(
    recorder: Recorder, job: Job, experiment: Experiment, observer: Observer
) -> None:
    overview = {"loss": ["(train|val|test)/(global_)?loss"]}
    if experiment.data.task != "regression":
        overview["macro-F1"] = ["(val|test)/macro_f1"]
    columns = values.decisive(job.settings) | {"rounds": job.settings.rounds}
    with writing(job.folder):
        board = recorder.board
        board.charts({"Overview": overview, **observer.charts, "Updates": {"size": ["update/.*"]}})
        board.hparams({k.removesuffix(".name"): v for k, v in columns.items() if v is not None})
        board.code_block("settings", files.config_text(job.settings))
        board.picture("partition", 0, figures.partition(experiment.data))
