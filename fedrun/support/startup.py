"""Import PyTorch quickly, and set up its threads to share a machine with other processes."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


def thread_variables() -> dict[str, str]:
    """Return the environment variables to set before OpenMP loads, unless the user has set any."""
    # By default an idle thread spins for milliseconds. Beside another busy process it then holds
    # the core that its partner needs, in every operation, and a run takes over ten times as long.
    set_by_user = {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & os.environ.keys()
    return {} if set_by_user else {"GOMP_SPINCOUNT": "1000"}


@contextmanager
def importing_torch() -> Iterator[None]:
    """Set OpenMP's variables and pause garbage collection while the block first imports torch."""
    if "torch" in sys.modules:
        yield
        return
    variables = thread_variables()
    os.environ.update(variables)
    # The imports create almost a million long-lived objects. The collector would scan them
    # again and again, and once more at exit.
    with collection_paused():
        try:
            yield
        finally:
            gc.freeze()
            for name in variables:
                del os.environ[name]


@contextmanager
def collection_paused() -> Iterator[None]:
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()
