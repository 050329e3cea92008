"""A runner for federated-learning experiments."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fedrun.errors import Interrupted, UsageError

if TYPE_CHECKING:
    from fedrun.api import evaluate, export, load, run, sweep
    from fedrun.config.schema import ClientSettings, ServerSettings, Settings
    from fedrun.contracts.algorithm import Algorithm, ClientState, Setup, Update
    from fedrun.contracts.batch import Batch
    from fedrun.contracts.clients import Clients, GradientAt
    from fedrun.contracts.layout import Layout
    from fedrun.contracts.logger import Logger, RunInfo
    from fedrun.contracts.part import RawBatch
    from fedrun.contracts.participation import Cohort, Participation, Population
    from fedrun.contracts.partition import Division
    from fedrun.contracts.server import Server
    from fedrun.contracts.stage import ChangedSplit, PrivateStep, Sender, Stage
    from fedrun.contracts.task import Task
    from fedrun.contracts.tokens import TokenSpec
    from fedrun.runs.result import Result

__version__ = "0.1.0"
__all__ = ["Interrupted", "Result", "Settings", "UsageError"]
__all__ += ["evaluate", "export", "load", "run", "sweep"]
# The rest is for writing parts.
__all__ += ["Algorithm", "Batch", "ClientState", "Clients", "GradientAt", "Layout", "Update"]
__all__ += ["ClientSettings", "Server", "ServerSettings", "Setup"]
__all__ += ["Cohort", "Division", "Participation", "Population"]
__all__ += ["ChangedSplit", "PrivateStep", "RawBatch", "Sender", "Stage"]
__all__ += ["Logger", "RunInfo", "Task", "TokenSpec"]

# These are imported on first use, so that --help and report start without torch.
_NAMES_BY_MODULE = {
    "contracts.algorithm": ["Algorithm", "ClientState", "Setup", "Update"],
    "contracts.batch": ["Batch"],
    "contracts.clients": ["Clients", "GradientAt"],
    "contracts.layout": ["Layout"],
    "contracts.logger": ["Logger", "RunInfo"],
    "contracts.part": ["RawBatch"],
    "contracts.participation": ["Cohort", "Participation", "Population"],
    "contracts.partition": ["Division"],
    "contracts.server": ["Server"],
    "contracts.stage": ["ChangedSplit", "PrivateStep", "Sender", "Stage"],
    "contracts.task": ["Task"],
    "contracts.tokens": ["TokenSpec"],
    "config.schema": ["ClientSettings", "ServerSettings", "Settings"],
    "runs.result": ["Result"],
    "api": ["evaluate", "export", "load", "run", "sweep"],
}


def __getattr__(name: str) -> Any:
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(import_module(f"fedrun.{module}"), name)
    raise AttributeError(f"module 'fedrun' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
