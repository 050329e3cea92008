"""One run from its folder to its result: check, restore, train, record."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from fedrun import console, describe, signals, usercode, worker
from fedrun.analysis import observer_for
from fedrun.engine import hardware
from fedrun.engine.ranks import Ranks, started
from fedrun.errors import Diverged
from fedrun.experiment import Experiment
from fedrun.recording import Recording
from fedrun.runs import checkpoint, start
from fedrun.runs import folder as files
from fedrun.runs.files import locked
from fedrun.runs.folder import Job, Result


def train(job: Job, ranks: Ranks | None = None, slot: int = 0, slots: int = 1) -> Result:
    """Start or continue the job. `ranks` are torchrun's; `slots` jobs share this machine."""
    settings, folder = job.settings, job.folder
    with ExitStack() as stack:
        stack.enter_context(signals.interruptible())
        stack.enter_context(locked(folder))
        stack.enter_context(files.working_in(job.workdir))
        stack.enter_context(torch.random.fork_rng(devices=[]))
        allowance = hardware.allowance(settings, slot, slots)
        code = {k: v for target in settings.targets for k, v in usercode.sources(target).items()}
        old = start.checked_record(job, code)
        experiment = Experiment(settings)
        fingerprints = experiment.data.fingerprints
        start.check_data(job, old, fingerprints)
        if files.is_finished(job):
            files.say_finished(folder)
            return Result(folder, "finished", files.read_metrics(folder)[0])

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
