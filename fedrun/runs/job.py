"""One run from its folder to its result: check, restore, train, record."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from fedrun.analysis import observer_for
from fedrun.engine import worker
from fedrun.engine.machine import hardware
from fedrun.engine.machine.ranks import Ranks, started
from fedrun.engine.setup import Experiment
from fedrun.errors import Diverged
from fedrun.parts import usercode
from fedrun.runs import checkpoint, describe, start
from fedrun.runs import folder as run_folder
from fedrun.runs.folder import Job, Result
from fedrun.runs.recording import Recording
from fedrun.runs.storage import locked
from fedrun.support import console, signals


def train(job: Job, ranks: Ranks | None = None, slot: int = 0, slots: int = 1) -> Result:
    """Start or continue the job. `ranks` are torchrun's; `slots` jobs share this machine."""
    settings, folder = job.settings, job.folder
    with ExitStack() as stack:
        stack.enter_context(signals.interruptible())
        stack.enter_context(locked(folder))
        stack.enter_context(run_folder.working_in(job.workdir))
        stack.enter_context(torch.random.fork_rng(devices=[]))
        allowance = hardware.allowance(settings, slot, slots)
        code = {k: v for target in settings.targets for k, v in usercode.sources(target).items()}
        old = start.checked_record(job, code)
        experiment = Experiment(settings)
        fingerprints = experiment.data.fingerprints
        start.check_data(job, old, fingerprints)
        if run_folder.is_finished(job):
            run_folder.say_finished(folder)
            return Result(folder, "finished", run_folder.read_metrics(folder)[0])

        network = experiment.network
        observer = observer_for(settings, experiment.data, network.module)
        initial = network.initial.stored(network.layout)
        begin, origin = start.starting_point(job, old, fingerprints, initial)
        processes = ranks.local_size if ranks else experiment.workers(allowance)
        experiment.check_memory(allowance, processes)
        order = worker.Order(settings, begin.state, str(Path.cwd()), None if ranks else allowance)
        ranks = ranks or stack.enter_context(started(processes))
        stack.enter_context(_leading(ranks, order, experiment))
        engine = stack.enter_context(experiment.engine(allowance, ranks, begin.state))

        console.fields(describe.header(experiment, engine.placement) | observer.header)
        for warning in describe.warnings(experiment, job.overrides):
            console.warn(warning)
        if begin.history:
            console.say(f"Going on from round {engine.state.round}.")
        record = start.new_record(
            job, old, code, fingerprints, engine.placement, engine.state.round, origin
        )
        with signals.uninterrupted():
            start.write_setup(job, experiment.data, record, code)
            # A branch gets a checkpoint of its own at once, since its origin may move on.
            if begin.history and not (folder / checkpoint.LATEST).exists():
                checkpoint.save(folder, begin, network.state_dict(engine.state))
        history = Recording(job, experiment, engine, observer, record, begin.history).run()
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
