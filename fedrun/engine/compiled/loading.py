"""Load the kernels from the cache, or compile them. Numba is slow to import, so that waits too."""

import hashlib
import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

from filelock import FileLock

from fedrun.support import console


def load_kernels(arguments: tuple) -> Callable[..., None]:
    """Return `kernels.steps.run`, compiled for arguments of these types."""
    import numba
    from numba.core import event

    from fedrun.engine.compiled.kernels.steps import run

    class Announcement(event.Listener):
        def on_start(self, compiling: Any) -> None:
            if compiling.data["dispatcher"] is function:
                console.notify(
                    "Compiling the kernels for small networks. This is done once.", "note"
                )

        def on_end(self, _compiling: Any) -> None:
            pass

    function: Any = numba.njit(nogil=True, error_model="numpy")(run)
    with ExitStack() as stack:
        try:
            folder = _cache_folder()
            folder.mkdir(parents=True, exist_ok=True)
            # Of the jobs that start together, one compiles, and the others wait for it.
            stack.enter_context(FileLock(folder / "lock"))
            with patch.object(numba.config, "CACHE_DIR", str(folder)):
                function.enable_caching()
        except (OSError, RuntimeError) as error:
            console.notify(
                f"The kernels cannot be cached ({error}), so every run compiles them. Set "
                "NUMBA_CACHE_DIR to a folder that you can write to."
            )
        with event.install_listener("numba:compile", Announcement()):
            function.compile(tuple(map(numba.typeof, arguments)))
    function.disable_compile()
    return function


def _cache_folder() -> Path:
    """Name it by all of the kernels' source, since Numba notices a change in one file only."""
    here = Path(__file__).parent
    sources = [here / "formats.py", *sorted(here.glob("kernels/*.py"))]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("NUMBA_CACHE_DIR") or user_cache) / "fedrun" / "kernels" / digest
