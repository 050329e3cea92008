"""One run from its folder to its result: check, restore, train, record."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedrun.analysis import figures, observer_for
from fedrun.analysis.observer import Observer
from fedrun.contracts.logger import Logger
from fedrun.engine import worker
from fedrun.engine.loop import rounds
from fedrun.engine.machine import hardware, process
from fedrun.engine.machine.hardware import Allowance
from fedrun.engine.machine.ranks import Ranks, started
from fedrun.engine.scoring import by_client
from fedrun.engine.setup.experiment import Engine, Experiment
from fedrun.errors import Diverged
from fedrun.parts import build, usercode
from fedrun.runs import (
    adapted,
    checkpoint,
    client_scores,
    corrections,
    describe,
    migrations,
    start,
    versions,
)
from fedrun.runs import folder as run_folder
from fedrun.runs.folder import Job
from fedrun.runs.loggers.guarded import Guarded
from fedrun.runs.loggers.tensorboard import TensorBoard
from fedrun.runs.recorder import Recorder
from fedrun.runs.result import Result
from fedrun.runs.shared import SharedRounds
from fedrun.runs.storage import locked, write_json
from fedrun.runs.stored_run import save_adapter
from fedrun.support import console, signals
from fedrun.support.tags import History, Row


def train(job: Job, ranks: Ranks | None = None, slot: int = 0, slots: int = 1) -> Result:
    """Start or continue the job. `ranks` are torchrun's; `slots` jobs share this machine."""
    settings, folder = job.settings, job.folder
    with ExitStack() as stack:
        stack.enter_context(signals.interruptible())
        stack.enter_context(locked(folder))
        stack.enter_context(run_folder.working_in(job.workdir))
        stack.enter_context(process.left_as_found())
        stack.enter_context(process.shortage_explained())
        allowance = hardware.allowance(settings, slot, slots)
        warnings = stack.enter_context(console.collected_warnings())
        code = {k: v for target in settings.targets for k, v in usercode.sources(target).items()}
        job = adapted.with_stored_values(job)
        old = start.checked_record(job, code)
        experiment = Experiment(
            migrations.reading_as_it_began(job, old), start.model_seed(job, old)
        )
        start.check_inputs(job, old, experiment)
        start.check_extension(job, old, experiment)
        settings = experiment.choices.applied_to(job.settings)
        job = replace(job, settings=settings)
        if checkpoint.is_complete(job):
            corrections.announce(corrections.of_run(folder, old or {}))
            run_folder.say_finished(folder)
            return Result(folder, "finished", run_folder.read_metrics(folder)[0])

        network = experiment.network
        observer = observer_for(settings, experiment.data, network.module)
        loggers = _loggers(experiment, observer)
        begin, origin = start.starting_point(job, old, experiment)
        record = start.new_record(job, old, experiment, begin=begin, code=code, origin=origin)
        if old is None:
            versions.check_siblings(settings, record, job.siblings)
        inputs = [record["data"], code, record["frozen"], record["versions"], allowance]
        shared = SharedRounds(job, [*inputs, ranks and ranks.size], experiment.depends_on)
        is_borrowed = bool(begin.history) and not (folder / checkpoint.LATEST).exists()
        if not begin.state["round"] and (found := shared.latest()):
            begin, is_borrowed = found, True
        engine = stack.enter_context(_leading(experiment, allowance, ranks, begin.state))
        state = engine.state

        describe.introduce(experiment, engine, observer, job)
        if begin.history:
            console.say(f"Going on from round {state.round}.")
        record = start.with_placement(record, old, engine.placement)
        if old and state.is_last(settings):  # No round is left that would warn again.
            warnings += [text for text in old.get("warnings", []) if text not in warnings]
        record["warnings"] = warnings  # Later ones join this list, and are saved with the record.
        saver = checkpoint.Saver(folder, network, begin.client_files)
        with signals.uninterrupted():
            start.write_setup(job, experiment.data, record, code)
            for group, facts in engine.facts.items():
                write_json(folder / f"{group}.json", facts)
            # A branch gets a checkpoint of its own at once, since its origin may move on.
            if is_borrowed:
                saver.save(state, begin.history)
                record["round"] = state.round

        history, repeated = _standing(begin.history, state.round == 0 or state.is_last(settings))
        with Recorder(
            job, record, saver, state=state, history=history, loggers=loggers
        ) as recorder:
            recorder.picture("partition", 0, figures.partition(experiment.data))
            _record_rounds(experiment, engine, observer, recorder, shared, repeated)
            pictures = figures.of_test(experiment.data, engine.evaluator.test_counts)
            for tag, figure in (pictures | observer.figures(recorder.history)).items():
                recorder.picture(tag, recorder.state.round, figure)
            client_scores.write(folder, engine.evaluator.client_rows)
            describe.conclude(experiment, recorder.state, engine.evaluator.test_counts)
        if run_folder.exports_adapter(settings, record, experiment.data.task):
            save_adapter(folder)
        if remark := observer.conclusion(recorder.history):
            console.say(remark)
    return Result(folder, "finished", recorder.history)


def _record_rounds(
    experiment: Experiment,
    engine: Engine,
    observer: Observer,
    recorder: Recorder,
    shared: SharedRounds,
    repeated: Row,
) -> None:
    settings, views = experiment.settings, experiment.network.layout.views
    attributes = describe.attributes(experiment)
    burn_in = build.burn_in_rounds(settings.algo)
    latest: Row = {}
    with console.progress("round", settings.rounds, engine.state.round) as show:
        for state, metrics in rounds(experiment, engine):
            if not repeated:
                before, after = views(recorder.state.weights), views(state.weights)
                seen = observer.measure(state.round, before, after, recorder.history)
                metrics |= {tag: value for tag, value in seen.items() if math.isfinite(value)}
            recorder.log(state, {"round": state.round, **repeated, **metrics})
            shared.offer(experiment.network, state, recorder.history)
            repeated = {}
            latest |= recorder.history[-1]
            if "time/eval_s" in recorder.history[-1]:
                latest["scored_in"] = state.round
            if not state.is_last(settings):
                show(state.round, describe.headline(burn_in, latest))
            if state.round == engine.state.round + 1:
                describe.warn_of_changes(attributes, describe.attributes(experiment))
    console.say(
        f"round {latest['round']:,}/{settings.rounds:,}  {describe.headline(burn_in, latest)}"
    )


def _standing(history: History, is_last_repeated: bool) -> tuple[History, Row]:
    """The rows that stand, and the row of a first or last round that the loop measures again."""
    rows = [{k: v for k, v in row.items() if not k.startswith("final/")} for row in history]
    return (rows[:-1], rows[-1]) if rows and is_last_repeated else (rows, {})


def _loggers(experiment: Experiment, observer: Observer) -> list[Logger]:
    overview = {"loss": ["(train|val|test|personal)/(global_)?loss"]}
    if experiment.data.task in ("multiclass", "multilabel"):
        overview["macro-F1"] = ["(val|test|personal)/macro_f1"]
    charts = {"Overview": overview, **observer.charts, "Updates": {"norm and drift": ["update/.*"]}}
    if experiment.owners and len(experiment.owners.names) <= by_client.FEW:
        is_binary, has_classes = experiment.data.outputs == 2, experiment.data.task == "multiclass"
        names = by_client.CHARTED[: 1 + has_classes + (has_classes and is_binary)]
        charts["By client"] = {name: [f"clients/{name}/.*"] for name in names}
    return [TensorBoard(charts), Guarded(experiment.build(experiment.settings.logger, Logger))]


@contextmanager
def _leading(
    experiment: Experiment, allowance: Allowance, ranks: Ranks | None, stored: dict[str, Any]
) -> Iterator[Engine]:
    """Rank 0's engine, with the other ranks following it. They are started unless given."""
    processes = ranks.local_size if ranks else experiment.needs.workers(allowance)
    experiment.needs.check_memory(allowance, processes)
    order = worker.Order(
        settings=experiment.settings,
        model_seed=experiment.model_seed,
        stored=stored,
        workdir=str(Path.cwd()),
        allowance=None if ranks else allowance,
    )
    with nullcontext(ranks) if ranks else started(processes) as team:
        team.broadcast(order)
        try:
            worker.agree(team, experiment)
            with experiment.engine(allowance, team, stored) as engine:
                yield engine
        except BaseException as error:
            team.in_step = isinstance(error, Diverged)  # which every rank sees in the same round
            raise
