"""Run one job: check its folder, restore its state, train, and record the results."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from fedrun.analysis import figures, observer_for
from fedrun.analysis.observer import Observer
from fedrun.contracts.logger import Logger
from fedrun.engine import worker
from fedrun.engine.loop import run_rounds
from fedrun.engine.machine import hardware, process
from fedrun.engine.machine.hardware import Resources
from fedrun.engine.machine.ranks import Ranks, start_workers
from fedrun.engine.scoring import by_client
from fedrun.engine.setup.engine import Engine, start_engine
from fedrun.engine.setup.experiment import Experiment
from fedrun.errors import Diverged
from fedrun.parts import build, objects
from fedrun.runs import checkpoint, client_scores, describe, start, versions
from fedrun.runs.folder import Job, exports_adapter, read_metrics, stored_slots, working_in
from fedrun.runs.loggers.tensorboard import Layout
from fedrun.runs.recorder import Recorder, add_placement, new_record, write_setup
from fedrun.runs.result import Result
from fedrun.runs.shared import SharedRounds
from fedrun.runs.storage import locked
from fedrun.runs.stored_run import save_adapter
from fedrun.support import console, limits, round_progress, signals
from fedrun.support.tags import History, MetricsRow


def train(job: Job, ranks: Ranks | None, slot: int = 0, slots: int | None = None) -> Result:
    """Start or continue the job.

    `ranks` is given under torchrun. The job is number `slot` of the `slots` jobs that share this
    machine. By default it keeps the share with which it began, since that decides its rounding.
    """
    with (
        signals.interruptible(),
        locked(job.folder),
        working_in(job.workdir),
        process.restore_global_state(),
        process.explain_out_of_memory(),
    ):
        slots = slots or stored_slots(job) or 1
        resources = hardware.find_resources(job.settings, slot, slots)
        with console.collected_warnings() as warnings:
            checked = start.check_job(job)
            if checkpoint.is_complete(checked.job):
                describe.say_finished(job.folder)
                return Result(job.folder, "finished", read_metrics(job.folder)[0])
            history = _train_checked(checked, resources, ranks, warnings)
    return Result(job.folder, "finished", history)


def _train_checked(
    checked: start.CheckedJob,
    resources: Resources,
    ranks: Ranks | None,
    warnings: list[str],
) -> History:
    """Train the rounds that the folder lacks. The console adds each new warning to `warnings`."""
    job, experiment, old_record, code = checked
    observer = observer_for(experiment)
    layout = _choose_layout(experiment, observer)
    logger = experiment.build(experiment.settings.logger, Logger)
    begin, origin = start.find_starting_point(checked)
    record = new_record(checked, begin.state, origin)
    record |= {"slots": resources.slots, "cores": limits.cores()}
    if old_record is None:
        versions.check_siblings(job.settings, record, job.siblings)

    # Take over the first rounds from another job of the sweep, if one has trained the same rounds.
    inputs = [record["data"], code, record["frozen"], record["versions"], resources.summary()]
    shared = SharedRounds(job, [*inputs, ranks.size if ranks else None], experiment.depends_on)
    borrowed = None if begin.state["round"] else shared.load_latest()
    begin = borrowed or begin
    is_unsaved = bool(begin.history) and not (job.folder / checkpoint.LATEST).exists()

    with _start_engine(experiment, resources, ranks, begin.state) as engine:
        state = engine.state
        observer.start(engine)
        describe.print_header(experiment, engine, observer, job)
        if begin.history and not borrowed:
            console.say(f"Continuing from round {state.round}.")
        add_placement(record, old_record, engine.placement)
        if old_record and state.is_last(job.settings):  # No round is left that would warn again.
            warnings += [text for text in old_record["warnings"] if text not in warnings]
        record["warnings"] = warnings

        saver = checkpoint.Saver(job.folder, experiment.network, begin.client_files)
        with signals.uninterrupted():
            write_setup(checked, record, engine)
            if borrowed or is_unsaved:  # Save at once, since a branch's origin may change.
                saver.save(state, begin.history)
                record["round"] = state.round

        # The final/ metrics are dropped, since they belong to the run's new last round.
        rows = [{k: row[k] for k in row if not k.startswith("final/")} for row in begin.history]
        evaluates_again = state.round == 0 or state.is_last(job.settings)
        repeated_row = rows.pop() if rows and evaluates_again else {}
        with Recorder(job, record, saver, state, rows, layout, logger) as recorder:
            recorder.picture("partition", 0, figures.plot_partition(experiment.data))
            _record_rounds(experiment, engine, observer, recorder, shared, repeated_row)
        if exports_adapter(job.settings, record, experiment.data.task):
            save_adapter(job.folder)
        if remark := observer.conclusion(recorder.history):
            console.say(remark)
    return recorder.history


def _record_rounds(
    experiment: Experiment,
    engine: Engine,
    observer: Observer,
    recorder: Recorder,
    shared: SharedRounds,
    repeated_row: MetricsRow,  # the stored row of the first round, if that is evaluated again
) -> None:
    """Run and log the rounds, write the final figures and scores, and say how the run ended."""
    settings = experiment.settings
    attributes = describe.part_attributes(experiment)
    burn_in = build.burn_in_rounds(settings.algo)
    latest: MetricsRow = {}  # the latest value of every metric
    with round_progress.showing(settings.rounds, engine.state.round) as end_round:
        for state, metrics in run_rounds(experiment, engine):
            if not repeated_row:
                observed = observer.measure(recorder.state, state, recorder.history)
                metrics |= {tag: value for tag, value in observed.items() if math.isfinite(value)}
            row = {"round": state.round, **repeated_row, **metrics}
            repeated_row = {}
            recorder.log(state, row)
            shared.save_if_shared(experiment.network, state, recorder.history)
            latest |= row
            if "time/eval_s" in row:
                latest["scored_in"] = state.round
            if not state.is_last(settings):
                end_round(state.round, describe.format_scores(burn_in, latest))
            if state.round == engine.state.round + 1:
                describe.warn_of_changed_parts(attributes, describe.part_attributes(experiment))
    scores = describe.format_scores(burn_in, latest)
    console.say(f"round {latest['round']:,}/{settings.rounds:,}  {scores}")

    counts = engine.evaluator.test_counts, engine.evaluator.posterior.test_counts
    pictures = figures.plot_test_results(experiment.data, *counts)
    for tag, figure in (pictures | observer.figures(recorder.history)).items():
        recorder.picture(tag, recorder.state.round, figure)
    client_scores.write(recorder.job.folder, engine.evaluator.client_rows)
    describe.conclude(experiment, recorder.state, latest, engine.evaluator.test_counts)


def _choose_layout(experiment: Experiment, observer: Observer) -> Layout:
    data = experiment.data
    overview = {"loss": ["(train|val|test|personal|posterior|unseen)/(global_)?loss"]}
    if data.task in ("multiclass", "multilabel"):
        overview["macro-F1"] = ["(val|test|personal|unseen)/macro_f1"]
    elif (metric := experiment.task.main_metric) != "loss":
        overview[metric] = [f"(val|test|personal|unseen)/{metric}"]
    charts = {"Overview": overview, **observer.charts, "Updates": {"norm and drift": ["update/.*"]}}
    if experiment.owners and len(experiment.owners.names) <= by_client.MAX_CHARTED_CLIENTS:
        names = ["loss"]
        if data.task == "multiclass":
            names += ["accuracy", "auroc"] if len(data.labels or ()) == 2 else ["accuracy"]
        elif experiment.task.main_metric in by_client.CHARTED_METRICS[1:]:
            names.append(experiment.task.main_metric)
        charts["By client"] = {name: [f"clients/{name}/.*"] for name in names}
    metrics = dict.fromkeys(["loss", "macro_f1", experiment.task.main_metric])
    splits = ["test", "personal"] if "test" in data.held_out else ["train", *data.held_out]
    return Layout([f"{split}/{metric}" for split in splits for metric in metrics], charts)


@contextmanager
def _start_engine(
    experiment: Experiment, resources: Resources, ranks: Ranks | None, state: dict[str, Any]
) -> Iterator[Engine]:
    """Yield rank 0's engine. Start the other ranks too, unless torchrun has provided `ranks`."""
    processes = ranks.local_size if ranks else experiment.needs.workers(resources)
    experiment.needs.check_memory(resources, processes)
    measured = None if ranks else resources  # Under torchrun, each machine measures itself.
    settings, seed = experiment.settings, experiment.model_seed
    is_alone = (ranks.size if ranks else processes) == 1
    packed = b"" if is_alone else objects.pack(settings.targets)
    order = worker.Order(settings, seed, state, str(Path.cwd()), measured, packed)
    with nullcontext(ranks) if ranks else start_workers(processes) as team:
        team.broadcast(order)
        try:
            worker.check_same_inputs(team, experiment)
            with start_engine(experiment, resources, team, state) as engine:
                yield engine
        except BaseException as error:
            team.in_step = isinstance(error, Diverged)  # Every rank diverges in the same round.
            raise
