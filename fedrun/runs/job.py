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
from fedrun.parts import build
from fedrun.runs import checkpoint, client_scores, describe, start, versions
from fedrun.runs import folder as run_folder
from fedrun.runs.folder import Job
from fedrun.runs.loggers.guarded import Guarded
from fedrun.runs.loggers.tensorboard import TensorBoard
from fedrun.runs.record import add_placement, new_record, write_setup
from fedrun.runs.recorder import Recorder
from fedrun.runs.result import Result
from fedrun.runs.shared import SharedRounds
from fedrun.runs.start import CheckedJob
from fedrun.runs.storage import locked
from fedrun.runs.stored_run import save_adapter
from fedrun.support import console, signals
from fedrun.support.tags import History, MetricsRow


def train(
    job: Job,
    ranks: Ranks | None = None,
    slot: int = 0,
    slots: int = 1,
    last_header: describe.Header | None = None,
) -> Result:
    """Start or continue the job.

    `ranks` is given under torchrun. The job is number `slot` of the `slots` jobs that share this
    machine. A sweep passes `last_header`, so that a job prints only the header lines that differ.
    """
    with (
        signals.interruptible(),
        locked(job.folder),
        run_folder.working_in(job.workdir),
        process.restore_global_state(),
        process.explain_out_of_memory(),
    ):
        resources = hardware.find_resources(job.settings, slot, slots)
        with console.collected_warnings() as warnings:
            checked = start.check_job(job)
            if checkpoint.is_complete(checked.job):
                describe.say_finished(job.folder)
                history = run_folder.read_metrics(job.folder)[0]
            else:
                history = _train_checked(checked, resources, ranks, warnings, last_header)
    return Result(job.folder, "finished", history)


def _train_checked(
    checked: CheckedJob,
    resources: Resources,
    ranks: Ranks | None,
    warnings: list[str],
    last_header: describe.Header | None,
) -> History:
    """Train the rounds that the folder lacks. The console adds each new warning to `warnings`."""
    job, experiment, old_record, code = checked
    observer = observer_for(job.settings, experiment.data, experiment.network.module)
    loggers = _build_loggers(experiment, observer)
    begin, origin = start.find_starting_point(checked)
    record = new_record(checked, begin.state, origin)
    if old_record is None:
        versions.check_siblings(job.settings, record, job.siblings)

    # Take over the first rounds from another job of the sweep, if one has trained the same rounds.
    inputs = [record["data"], code, record["frozen"], record["versions"], resources]
    shared = SharedRounds(job, [*inputs, ranks.size if ranks else None], experiment.depends_on)
    borrowed = None if begin.state["round"] else shared.load_latest()
    begin = borrowed or begin
    is_unsaved = bool(begin.history) and not (job.folder / checkpoint.LATEST).exists()

    with _start_engine(experiment, resources, ranks, begin.state) as engine:
        state = engine.state
        describe.print_header(experiment, engine, observer, job, last_header)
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

        evaluates_again = state.round == 0 or state.is_last(job.settings)
        history, repeated_row = _split_history(begin.history, evaluates_again)
        with Recorder(job, record, saver, state, history, loggers) as recorder:
            recorder.picture("partition", 0, figures.plot_partition(experiment.data))
            _record_rounds(experiment, engine, observer, recorder, shared, repeated_row)
            _record_results(experiment, engine, observer, recorder, job.folder)
        if run_folder.exports_adapter(job.settings, record, experiment.data.task):
            save_adapter(job.folder)
        if remark := observer.conclusion(recorder.history):
            console.say(remark)
    return recorder.history


def _split_history(history: History, repeats_last_row: bool) -> tuple[History, MetricsRow]:
    """Return the rows that stay, and the last row apart if the loop will evaluate it again.

    The final/ metrics are dropped, since they belong to the run's new last round.
    """
    rows = [{k: v for k, v in row.items() if not k.startswith("final/")} for row in history]
    return (rows[:-1], rows[-1]) if rows and repeats_last_row else (rows, {})


def _record_rounds(
    experiment: Experiment,
    engine: Engine,
    observer: Observer,
    recorder: Recorder,
    shared: SharedRounds,
    repeated_row: MetricsRow,
) -> None:
    """Run the round loop, log each round, and show the progress."""
    settings, views = experiment.settings, experiment.network.layout.views
    attributes = describe.part_attributes(experiment)
    burn_in = build.burn_in_rounds(settings.algo)
    latest: MetricsRow = {}  # the latest value of every metric
    with console.progress("round", settings.rounds, engine.state.round) as show:
        for state, metrics in run_rounds(experiment, engine):
            if not repeated_row:
                before, after = views(recorder.state.weights), views(state.weights)
                observed = observer.measure(state.round, before, after, recorder.history)
                metrics |= {tag: value for tag, value in observed.items() if math.isfinite(value)}
            row = {"round": state.round, **repeated_row, **metrics}
            repeated_row = {}
            recorder.log(state, row)
            shared.save_if_shared(experiment.network, state, recorder.history)
            latest |= row
            if "time/eval_s" in row:
                latest["scored_in"] = state.round
            if not state.is_last(settings):
                show(state.round, describe.format_scores(burn_in, latest))
            if state.round == engine.state.round + 1:
                describe.warn_of_changed_parts(attributes, describe.part_attributes(experiment))
    scores = describe.format_scores(burn_in, latest)
    console.say(f"round {latest['round']:,}/{settings.rounds:,}  {scores}")


def _record_results(
    experiment: Experiment, engine: Engine, observer: Observer, recorder: Recorder, folder: Path
) -> None:
    """Write the figures and the clients' scores after the last round, and say how the run ended."""
    pictures = figures.plot_test_results(experiment.data, engine.evaluator.test_counts)
    for tag, figure in (pictures | observer.figures(recorder.history)).items():
        recorder.picture(tag, recorder.state.round, figure)
    client_scores.write(folder, engine.evaluator.client_rows)
    describe.conclude(experiment, recorder.state, engine.evaluator.test_counts)


def _build_loggers(experiment: Experiment, observer: Observer) -> list[Logger]:
    """Return TensorBoard, with the charts that suit this run, and the user's chosen logger."""
    data = experiment.data
    overview = {"loss": ["(train|val|test|personal)/(global_)?loss"]}
    if data.task in ("multiclass", "multilabel"):
        overview["macro-F1"] = ["(val|test|personal)/macro_f1"]
    charts = {"Overview": overview, **observer.charts, "Updates": {"norm and drift": ["update/.*"]}}
    if experiment.owners and len(experiment.owners.names) <= by_client.MAX_CHARTED_CLIENTS:
        count = 1  # The second metric needs classes, and the third needs exactly two classes.
        if data.task == "multiclass":
            count = 3 if data.outputs == 2 else 2
        charts["By client"] = {
            name: [f"clients/{name}/.*"] for name in by_client.CHARTED_METRICS[:count]
        }
    return [TensorBoard(charts), Guarded(experiment.build(experiment.settings.logger, Logger))]


@contextmanager
def _start_engine(
    experiment: Experiment, resources: Resources, ranks: Ranks | None, state: dict[str, Any]
) -> Iterator[Engine]:
    """Yield rank 0's engine. The other ranks follow it, and are started unless `ranks` is given."""
    processes = ranks.local_size if ranks else experiment.needs.workers(resources)
    experiment.needs.check_memory(resources, processes)
    order = worker.Order(
        settings=experiment.settings,
        model_seed=experiment.model_seed,
        stored=state,
        workdir=str(Path.cwd()),
        resources=None if ranks else resources,
    )
    with nullcontext(ranks) if ranks else start_workers(processes) as team:
        team.broadcast(order)
        try:
            worker.check_same_inputs(team, experiment)
            with start_engine(experiment, resources, team, state) as engine:
                yield engine
        except BaseException as error:
            team.in_step = isinstance(error, Diverged)  # Every rank diverges in the same round.
            raise
