"""Importing PyTorch quickly, and so that its threads can share a machine."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# By default an idle thread spins for milliseconds. Beside another busy process it then holds the
# core that its partner needs, in every operation, and a run takes over ten times as long.
_SPINS = "1000"


def thread_variables() -> dict[str, str]:
    """OpenMP reads them once, as it is loaded. A choice of the user's stands."""
    is_chosen = {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & os.environ.keys()
    return {} if is_chosen else {"GOMP_SPINCOUNT": _SPINS}


@contextmanager
def importing_torch() -> Iterator[None]:
    if "torch" in sys.modules:
        yield
        return
    variables, was_collecting = thread_variables(), gc.isenabled()
    os.environ.update(variables)
    # The imports make most of a million lasting objects. The collector would go through them
    # again and again, and once more at exit.
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_collecting:
            gc.enable()
        for name in variables:
            del os.environ[name]
