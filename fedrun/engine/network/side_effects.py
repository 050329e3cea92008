"""Stop a user's Python code before it does anything but compute. A fast path would skip that."""

import dis
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar

import torch

from fedrun.data.streaming.randomness import find_generators
from fedrun.engine.network.calls import Untraceable
from fedrun.support import startup

T = TypeVar("T")
_STORES = ("ATTR", "GLOBAL", "SUBSCR", "SLICE")
_HARMLESS = {len, isinstance, getattr, hasattr, min, max, sum, abs, round, all, any, callable}


def without_side_effects(code: Callable[[], T]) -> T:
    """Run the code. Raise `Untraceable` if a function outside PyTorch and fedrun may keep state."""

    def watched() -> T:
        sys.setprofile(_inspect)
        try:
            result = code()
            if sys.getprofile() is None:  # Python removes it when it raises.
                raise Untraceable("it catches all exceptions")
            return result
        finally:
            sys.setprofile(None)

    # A profiler of the user's stays on their own thread. A collection would run unrelated code.
    with startup.collection_paused(), ThreadPoolExecutor(1) as thread:
        return thread.submit(watched).result()


def _inspect(frame: FrameType, event: str, function: Any) -> None:
    if event not in ("call", "c_call") or not _is_called_for_user(frame):
        return
    code = frame.f_code
    where = f"{code.co_name} in {Path(code.co_filename).name}"
    if event == "c_call":
        package = str(function.__module__).partition(".")[0]
        of_tensor = isinstance(function.__self__, torch.Tensor | torch.Size)
        if not (of_tensor or package in ("torch", "math") or function in _HARMLESS):
            raise Untraceable(f"{where} calls {function.__name__}")
        return
    # All of the function is read, so a branch that this batch does not take counts too.
    for instruction in dis.get_instructions(code):
        action, _, target = instruction.opname.partition("_")
        is_outer = target == "DEREF" and instruction.argval in code.co_freevars
        if action in ("STORE", "DELETE") and (target in _STORES or is_outer):
            raise Untraceable(f"{where} stores a value")
    if find_generators([frame.f_globals.get(name) for name in code.co_names]):
        raise Untraceable(f"{where} draws random numbers")


def _is_called_for_user(frame: FrameType | None) -> bool:
    """Return whether this is a user's code, or a part of Python's library that such code calls."""
    while frame:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in sys.stdlib_module_names and not package.startswith("namedtuple_"):
            return package not in ("torch", "fedrun")
        frame = frame.f_back
    return False
