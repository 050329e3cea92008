"""The results of composing: a run's settings, or a sweep's jobs with the way to launch them."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.types import HydraContext
from omegaconf import DictConfig

from fedrun.config.overrides import quote
from fedrun.config.schema import Settings
from fedrun.errors import UsageError

_LAUNCHERS = {
    "BasicLauncher": "basic",
    "JoblibLauncher": "joblib",
    "LocalLauncher": "submitit_local",
    "SlurmLauncher": "submitit_slurm",
}


@dataclass(frozen=True)
class Composed:
    settings: Settings
    overrides: list[str]  # as typed, without those for Hydra itself
    folder: str | None  # hydra.run.dir, or hydra.sweep.subdir for a job of a sweep
    for_launcher: list[str]  # the overrides with the + and the recipe that Hydra needs


@dataclass(frozen=True)
class ComposedSweep:
    jobs: list[Composed]
    varied: list[str]  # the keys that are swept
    folder: str  # hydra.sweep.dir, or empty
    _master: DictConfig
    _loader: ConfigLoaderImpl

    @property
    def launcher(self) -> str:
        return launcher_name(self._master)

    def parallel_jobs(self, cores: int) -> int:
        per_batch = min(len(self.jobs), self._batch_size)
        if self.launcher == "joblib":
            n_jobs = self._master.hydra.launcher.n_jobs or 1
            return min(per_batch, n_jobs if n_jobs > 0 else max(1, cores + 1 + n_jobs))
        return per_batch if self.launcher == "submitit_local" else 1

    def batches(self) -> list[range]:
        numbers, size = range(len(self.jobs)), self._batch_size
        return [numbers[first : first + size] for first in numbers[::size]]

    def launch(self, task: Callable[[int], None], folder: Path, numbers: range) -> None:
        master = deepcopy(self._master)
        master.hydra.sweep.dir = path = str(folder).replace("${", r"\${")
        # Jobs make their own folders, so the launcher must leave no numbered ones.
        master.hydra.overrides.hydra += [quote("hydra.sweep.dir", path), "hydra.sweep.subdir=."]
        if self.launcher == "joblib":
            master.hydra.launcher.batch_size = "1"

        def call(_config: DictConfig) -> None:
            task(int(HydraConfig.get().job.num))

        context = HydraContext(self._loader, Callbacks(master))
        launcher = Plugins.instance().instantiate_launcher(
            hydra_context=context, task_function=call, config=master
        )
        overrides = [self.jobs[number].for_launcher for number in numbers]
        for result in launcher.launch(overrides, initial_job_idx=numbers[0]):
            _ = result.return_value  # This raises whatever the task raised.

    @property
    def _batch_size(self) -> int:
        size = self._master.hydra.sweeper.max_batch_size
        if size is not None and size < 1:
            raise UsageError(f"hydra.sweeper.max_batch_size={size} must be 1 or more, or null.")
        return size or len(self.jobs)


def launcher_name(config: DictConfig) -> str:
    """Name the launcher by its class, since a user's config for it may have any name."""
    kind = config.hydra.launcher._target_.rpartition(".")[2]
    return _LAUNCHERS.get(kind, kind)
