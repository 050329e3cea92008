"""The ranks other than 0. They train each job that rank 0 sends them, and write no files."""

import atexit
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from fedrun.config.schema import Settings
from fedrun.engine.loop import run_rounds
from fedrun.engine.machine import hardware, process
from fedrun.engine.machine.ranks import Ranks, join_ranks, leave_ranks
from fedrun.engine.setup.engine import start_engine
from fedrun.engine.setup.experiment import Experiment
from fedrun.errors import Diverged, FedrunError, UsageError, WorkerLost
from fedrun.parts import objects
from fedrun.support import console, usercode

T = TypeVar("T")


class Order(NamedTuple):
    """The message with which rank 0 starts a job on the other ranks."""

    settings: Settings
    model_seed: int
    stored: dict[str, Any] | None  # the state to continue from
    workdir: str
    resources: hardware.Resources | None  # None under torchrun, where each machine measures itself
    objects: bytes = b""  # the parts that a Python caller has passed as objects


def check_same_inputs(ranks: Ranks, experiment: Experiment) -> None:
    code = [usercode.sources(target) for target in experiment.settings.targets]
    by_rank = ranks.gather((experiment.data.fingerprints, experiment.frozen_fingerprint, code))
    for rank, inputs in enumerate(by_rank):
        if inputs != by_rank[0]:
            raise UsageError(
                f"Rank {rank} has other data, frozen weights or code than rank 0. Give every "
                "machine the same files, and seed any randomness in your own loader."
            )


@process.explain_out_of_memory()
def follow(ranks: Ranks) -> Any:
    """Train each job that rank 0 sends. Return the first message that is not an `Order`."""
    while isinstance(order := ranks.broadcast(), Order):
        with suppress(FileNotFoundError):
            os.chdir(order.workdir)
        with console.quiet(warnings=False), suppress(Diverged), process.restore_global_state():
            objects.unpack(order.objects)
            experiment = Experiment(order.settings, order.model_seed)
            check_same_inputs(ranks, experiment)
            resources = order.resources or hardware.find_resources(order.settings)
            with start_engine(experiment, resources, ranks, order.stored) as engine:
                for _ in run_rounds(experiment, engine):
                    pass
    return order


def on_rank_zero(command: Callable[[Ranks], T]) -> T:
    """Run the command on torchrun's rank 0. The other ranks train its jobs and get its outcome."""
    ranks = join_ranks()
    # Leaving the process group at exit could hang while other ranks are still in a job.
    atexit.unregister(leave_ranks)
    outcome: Any
    if ranks.rank > 0:
        outcome = follow(ranks)
        if isinstance(outcome, FedrunError):
            outcome = type(outcome)("Rank 0 stopped; see its message.")
    else:
        try:
            outcome = command(ranks)
        except FedrunError as error:
            outcome = error
        if ranks.in_step:
            ranks.broadcast(outcome)
    if ranks.in_step:
        atexit.register(leave_ranks)
    if isinstance(outcome, FedrunError):
        raise outcome
    return outcome


def _main(store_path: str) -> int:
    def exit_with_parent() -> None:
        os.read(0, 1)
        os._exit(1)

    # Rank 0 decides when to stop, so that it can save the last whole round first.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()
    try:
        follow(join_ranks(store_path))
    except FedrunError as error:
        if not isinstance(error, WorkerLost):
            console.warn(str(error), "error in a worker")
        return error.exit_status
    return 0


if __name__ == "__main__":
    # A pickled order is an instance of fedrun.engine.worker's `Order`, not of __main__'s.
    from fedrun.engine import worker

    sys.exit(worker._main(sys.argv[1]))
