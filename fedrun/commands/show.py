"""The flag `--cfg` prints the settings of a run or a sweep, and trains nothing."""

from typing import Any

import yaml

from fedrun.config import values
from fedrun.config.compose import Composer
from fedrun.errors import UsageError, did_you_mean
from fedrun.runs.folder import config_text
from fedrun.sweeps.manifest import job_names


def show_sweep(composer: Composer, overrides: list[str], which: str, package: str | None) -> None:
    """Print the settings that all jobs share, and then each job's other settings."""
    composed = composer.sweep(overrides)
    if which == "hydra":
        single = [line for line in overrides if values.key_of(line).startswith("hydra")]
        return show(composer, single, which, package)
    names = job_names(composed)
    jobs = [values.used(job.settings) for job in composed.jobs]
    if package not in (None, "_global_"):
        prefix = f"{package}."
        jobs = [{key: job[key] for key in job if f"{key}.".startswith(prefix)} for job in jobs]
        if not any(jobs):
            raise values.unknown_key(str(package))
    shared = dict(item for item in jobs[0].items() if all(item in job.items() for job in jobs))
    varied = [{key: value for key, value in job.items() if key not in shared} for job in jobs]
    printed = {"shared": shared, "jobs": dict(zip(names, varied, strict=True))}
    print(f"# {len(jobs):,} jobs")
    print(yaml.safe_dump(printed, sort_keys=False, allow_unicode=True), end="")


def show(composer: Composer, overrides: list[str], which: str, package: str | None) -> None:
    """Print a run's settings. `which` is job, hydra or all, and `package` a dotted key within."""
    settings = composer.run(overrides).settings
    package = None if package == "_global_" else package
    if which == "job" and not package:
        print(config_text(settings), end="")
        return
    printed: Any = {} if which == "hydra" else values.nested(settings)
    if which != "job":
        printed = {"hydra": composer.hydra_settings(overrides)} | printed
    for key in package.split(".") if package else ():
        if not isinstance(printed, dict) or key not in printed:
            hint = did_you_mean(key, printed) if isinstance(printed, dict) else ""
            raise UsageError(f"--cfg {which} has no {package}.{hint}")
        printed = printed[key]
    if not isinstance(printed, dict | list):
        print(printed)
        return
    heading = f"# @package {package}\n" if package else ""
    print(heading + yaml.safe_dump(printed, sort_keys=False, allow_unicode=True), end="")
