"""A runner for federated-learning experiments."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fedrun.errors import Interrupted, UsageError

if TYPE_CHECKING:
    from fedrun.algorithms.base import Algorithm, Clients, Server
    from fedrun.commands.train import run
    from fedrun.runs.folder import Result

__version__ = "0.1.0"
__all__ = ["Algorithm", "Clients", "Interrupted", "Result", "Server", "UsageError", "run"]

# Imported on first use, so that --help and report start without torch.
_HOMES = {
    "Algorithm": "fedrun.algorithms.base",
    "Clients": "fedrun.algorithms.base",
    "Server": "fedrun.algorithms.base",
    "Result": "fedrun.runs.folder",
    "run": "fedrun.commands.train",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fedrun' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
