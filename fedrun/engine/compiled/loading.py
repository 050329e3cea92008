"""Load the kernels from the cache, or compile them. Numba is slow to import, so that waits too."""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

from filelock import FileLock

from fedrun.data.io.cache import fingerprint
from fedrun.support import console


def load_kernels(arguments: tuple) -> Callable[..., None]:
    """Return `kernels.steps.run`, compiled for arguments of these types."""
    import numba

    from fedrun.engine.compiled.kernels.steps import run

    types = tuple(map(numba.typeof, arguments))
    function: Any = numba.njit(nogil=True, error_model="numpy")(run)
    with ExitStack() as stack:
        try:
            folder = _cache_folder(str(types))
            folder.mkdir(parents=True, exist_ok=True)
            with patch.object(numba.config, "CACHE_DIR", str(folder)):
                function.enable_caching()
            if not (folder / "ready").exists():
                console.notify("Compiling the kernels for small networks, once.", "note")
                # Of the jobs that start together, one compiles, and the others wait for it.
                stack.enter_context(FileLock(folder / "lock"))
                function.compile(types)
                (folder / "ready").touch()
        except (OSError, RuntimeError) as error:
            console.notify(
                f"The kernels cannot be cached ({error}), so every run compiles them. Set "
                "NUMBA_CACHE_DIR to a folder that you can write to."
            )
    function.compile(types)  # This loads them, if they are in the cache.
    function.disable_compile()
    return function


def _cache_folder(types: str) -> Path:
    """Name it by all that the code depends on. Numba would notice a change in one file only."""
    import numba
    from numba.core.codegen import get_host_cpu_features

    here = Path(__file__).parent
    sources = [
        path.read_text("utf-8")
        for path in [here / "formats.py", *sorted(here.glob("kernels/*.py"))]
    ]
    name = fingerprint(
        str(here), sources, types, numba.__version__, sys.version, get_host_cpu_features()
    )
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("NUMBA_CACHE_DIR") or user_cache) / "fedrun" / "kernels" / name
