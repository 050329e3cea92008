"""Composing checked settings from a command line, with Hydra. No DictConfig leaves this package."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy, deepcopy
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from typing import Any, NamedTuple

from hydra import version
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.config_store import ConfigNode, ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, ValueType
from hydra.core.plugins import Plugins
from hydra.core.utils import JobRuntime, setup_globals
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from fedrun.config import catalog, values
from fedrun.config.composed import Composed, ComposedSweep, launcher_name
from fedrun.config.loader import BUILT_IN, CachingLoader
from fedrun.config.overrides import parse_override, quote_if_needed, warn_if_read_as_number
from fedrun.config.schema import Settings
from fedrun.config.user_configs import UserConfigs
from fedrun.errors import UsageError, did_you_mean
from fedrun.support import console

MAX_JOBS = 10_000
_ADAPTABLE = "adaptable"  # In a recipe, ${adaptable:0.05} is a value that may be fitted to data.
_NO_OTHER_SWEEPER = (
    "Only Hydra's basic sweeper is supported; drop hydra/sweeper. To search with Optuna, use\n"
    "  fedrun tune algo=fedavg,fedpa 'client.lr=tag(log,interval(1e-3,1))'"
)
_Load = Callable[[list[str]], DictConfig]


class _Draft(NamedTuple):
    """A config as Hydra composed it, before it is resolved and checked."""

    config: DictConfig
    typed: list[str]  # the overrides as the user typed them, without those for Hydra itself
    added: set[str]  # keys that were typed without the + that Hydra needs


class Composer:
    """Turns overrides into the settings of a run or a sweep. Every fault raises `UsageError`."""

    def __init__(self, config_dir: str | None = None, config_name: str | None = None) -> None:
        version.setbase("1.3")
        setup_globals()
        OmegaConf.register_new_resolver(_ADAPTABLE, lambda value: value, replace=True)
        JobRuntime().set("name", "fedrun")
        ConfigStore.instance().repo["schema.yaml"] = _schema()
        self.user = UserConfigs(config_dir)
        self.loader = CachingLoader(self.user.folder)
        self.config_name = config_name or "config"
        flags = {"--config-dir": self.user.folder, "--config-name": config_name}
        self.flags = tuple(f"{flag}={value}" for flag, value in flags.items() if value)

    def options(self, group: str) -> list[str]:
        return self.loader.get_group_options(group)

    def free_name(self, group: str, name: str) -> str:
        option, number = name, 1
        while option in self.options(group):
            number += 1
            option = f"{name}_{number}"
        return option

    def add_option(self, group: str, name: str, target: str) -> str:
        option = self.free_name(group, name)
        node: Any = OmegaConf.load(catalog.CONFIGS / group / "custom.yaml")
        node.get(group, node)["_target_"] = target
        ConfigStore.instance().store(option, node, group, "_global_" if group in node else None)
        return option

    def declarations(self, group: str) -> dict[str, catalog.Declaration]:
        return catalog.built_in(group) | self.user.parts[group]

    def run(self, overrides: Sequence[str]) -> Composed:
        with self._usage_errors():
            draft = self._load(overrides, RunMode.RUN)
            if draft.config.hydra.mode == RunMode.MULTIRUN:
                console.warn("hydra.mode is ignored, so this is one run. Add -m to sweep.")
            return self._finish(draft, draft.config.hydra.run.dir)

    def hydra_settings(self, overrides: Sequence[str]) -> dict[str, Any]:
        with self._usage_errors():
            return _unresolved(self._load(overrides, RunMode.RUN).config.hydra)

    def sweep(self, overrides: Sequence[str]) -> ComposedSweep:
        with self._usage_errors():
            master, typed, _ = self._load(overrides, RunMode.MULTIRUN)
            if not master.hydra.sweeper._target_.endswith(".BasicSweeper"):
                raise UsageError(_NO_OTHER_SWEEPER)
            params = _unresolved(master.hydra.sweeper).get("params") or {}
            preset = [f"{key}={value}" for key, value in params.items()]
            parsed = OverridesParser.create(self.loader).parse_overrides([*preset, *typed])
            _check_sweep(parsed)
            jobs, commands = [], BasicSweeper.split_arguments(parsed, None)[0]
            for number, lines in enumerate(console.track(commands, "checking jobs", len(commands))):
                job = self._load_with_recipe(partial(self.loader.load_sweep_config, master), lines)
                job.config.hydra.job.num = number
                jobs.append(self._finish(job, job.config.hydra.sweep.subdir))
            if not jobs:
                raise UsageError("The sweep has no jobs: a range() or glob() in it is empty.")
            varied = [override.key_or_group for override in parsed if override.is_sweep_override()]
            return ComposedSweep(jobs, varied, master.hydra.sweep.dir, master, self.loader)

    def _load(self, overrides: Sequence[str], mode: RunMode) -> _Draft:
        """Merge the YAML files with the command line, and report features that fedrun lacks."""
        load = partial(self.loader.load_configuration, self.config_name, run_mode=mode)
        lines = [quote_if_needed(override) for override in overrides]
        if mode == RunMode.RUN:
            _check_single_values(lines)
            draft = self._load_with_recipe(load, lines)
        else:
            draft = self._load_with_user_keys(load, lines)
        for override in overrides:
            warn_if_read_as_number(override)
        hydra = draft.config.hydra
        if hydra.callbacks or hydra.job.chdir:
            raise UsageError("hydra.callbacks and hydra.job.chdir are not supported; drop them.")
        is_launched = mode == RunMode.MULTIRUN and launcher_name(draft.config) != "basic"
        if hydra.job.env_set.keys() - hydra.job.env_copy and not is_launched:
            console.warn("hydra.job.env_set acts only under a launcher. Export the variables.")
        return draft

    def _load_with_recipe(self, load: _Load, overrides: Sequence[str]) -> _Draft:
        """Compose, and compose again with the model's recipe if it needs one and none is chosen.

        A recipe is chosen in code, since Hydra's defaults list cannot depend on other settings.
        """
        draft = self._load_with_user_keys(load, overrides)
        groups = {name: draft.config.get(name) or {} for name in ("model", "data", "task")}
        if not all(isinstance(group, Mapping) for group in groups.values()):
            return draft
        choices = draft.config.hydra.runtime.choices
        user_traits = self.user.traits("model", choices.get("model"), draft.typed)
        traits = replace(catalog.traits_of("model", groups["model"].get("name")), **user_traits)
        if traits.needs_sequences:
            recipe = "sequences"
        else:
            recipe = traits.recipe or traits.load_hooks().choose_recipe(groups)
        if recipe is None or choices.get("model_recipe", "absent") is not None:
            return draft
        lines = [*overrides, f"model_recipe={recipe}"]
        if "tuned" in choices:  # Those values were tuned for the data set's usual model.
            lines.append("~tuned")
        return self._load_with_user_keys(load, lines)._replace(typed=draft.typed)

    def _load_with_user_keys(self, load: _Load, overrides: Sequence[str]) -> _Draft:
        """Compose, adding Hydra's + prefix to the keys that only the user's YAML files declare."""
        added: set[str] = set()
        while True:
            lines = [f"+{line}" if line.partition("=")[0] in added else line for line in overrides]
            try:
                config = load(lines)
                break
            except HydraException as error:
                key = _refused_key(error)
                if key is None or key in added or key not in self.user.keys:
                    raise
                added.add(key)
        lines = _unresolved(config.hydra.overrides.task)
        typed = [line.lstrip("+") if values.key_of(line) in added else line for line in lines]
        return _Draft(config, typed, added)

    def _finish(self, draft: _Draft, folder: Any) -> Composed:
        config, typed, added = draft
        plain, choices = _resolve(config), config.hydra.runtime.choices
        self.user.announce_replacements(choices)
        for group in values.PART_GROUPS:
            if isinstance(plain.get(group), dict):
                self.user.finish_group(group, plain[group], choices.get(group), added, typed)
        if "adaptable" not in map(values.key_of, typed):
            plain["adaptable"] = _adaptable_keys(config)
        for_launcher = _unresolved(config.hydra.overrides.task)
        return Composed(values.parse(plain), typed, str(folder) or None, for_launcher)

    @contextmanager
    def _usage_errors(self) -> Iterator[None]:
        try:
            yield
        except (HydraException, OmegaConfBaseException, YAMLError) as error:
            if isinstance(error, MissingConfigException) and "/" in (error.missing_cfg_file or ""):
                raise self._unknown_option(str(error.missing_cfg_file)) from None
            if key := _refused_key(error):
                raise values.unknown_key(key, self.user.keys) from None
            text = str(error) or str(error.__cause__)
            raise UsageError(text.split("\n\nConfig search path")[0].strip()) from None

    def _unknown_option(self, config_path: str) -> UsageError:
        group, _, option = config_path.rpartition("/")
        if group == "hydra/sweeper":
            return UsageError(_NO_OTHER_SWEEPER)
        known = self.options(group)
        hint = did_you_mean(option, known)
        if option in ("joblib", "submitit_local", "submitit_slurm"):
            hint = f" Install hydra-{option.partition('_')[0]}-launcher first."
        return UsageError(f"There is no {group}={option}.{hint} The choices: {', '.join(known)}.")


@contextmanager
def restore_hydra_state() -> Iterator[None]:
    """Undo the changes to Hydra's globals afterwards, since the caller may use Hydra itself."""
    Plugins.instance()  # Plug-ins store their configs only once, so those must be kept.
    store, runtime, base = ConfigStore.instance(), JobRuntime(), version.VersionBase.instance()
    saved = {name: copy(entry) for name, entry in store.repo.items()}, deepcopy(runtime.conf)
    saved_version = base.version_base
    try:
        yield
    finally:
        store.repo, runtime.conf = saved
        base.version_base = saved_version


def _check_single_values(lines: Sequence[str]) -> None:
    for line in lines:
        override = parse_override(line)
        if override.value_type == ValueType.SIMPLE_CHOICE_SWEEP:
            advice = "Add -m to sweep, or write a list as [a,b]."
            raise UsageError(f"{line} has several values. {advice}")
        if override.is_interval_sweep():
            raise UsageError(f"{line} is a range. Search it with fedrun tune.")


def _check_sweep(overrides: Sequence[Override]) -> None:
    """Refuse intervals and too many jobs. Hydra would take for ever to list a huge range()."""
    counts = {}
    for override in overrides:
        key = override.key_or_group
        if override.is_interval_sweep():
            raise UsageError(f"{key} is a range. Search it with fedrun tune, without -m.")
        if override.is_discrete_sweep():
            counts[key] = len(list(islice(override.sweep_iterator(), MAX_JOBS + 1)))
    if math.prod(counts.values()) > MAX_JOBS:
        raise UsageError(
            f"The sweep over {' and '.join(counts)} has more jobs than the limit of {MAX_JOBS:,}. "
            "Split it; several sweeps may share a name."
        )


@cache
def _schema() -> ConfigNode:
    """Return a config with every key. Parts' settings start as MISSING, to detect which are set."""
    schema = values.nested(Settings())
    for group in values.PART_GROUPS:
        schema[group] |= dict.fromkeys(catalog.settings_of(group), MISSING)
        schema[group] |= catalog.built_in(group)["custom"].defaults
    return ConfigNode("schema.yaml", OmegaConf.create(schema), None, None, BUILT_IN)


def _resolve(config: DictConfig) -> dict[str, Any]:
    """Return the keys that something has set, as plain values with interpolations resolved."""
    plain: dict[str, Any] = {}
    current: Any = HydraConfig.instance()  # Interpolations such as ${hydra:runtime.cwd} read it.
    before, current.cfg = current.cfg, config
    try:
        for key in [str(key) for key in config if key != "hydra"]:
            value = MISSING if OmegaConf.is_missing(config, key) else config[key]
            is_nested = OmegaConf.is_config(value)
            plain[key] = OmegaConf.to_container(value, resolve=True) if is_nested else value
    finally:
        current.cfg = before
    for group in values.PART_GROUPS:
        if isinstance(node := plain.get(group), dict):
            for key in catalog.settings_of(group):
                if node.get(key) == MISSING:
                    del node[key]
    if missing := min(_missing_keys(plain), default=None):
        raise UsageError(f"{missing} has no value. Give it as {missing}=VALUE.")
    return plain


def _adaptable_keys(config: DictConfig) -> list[str]:
    return [
        f"{group}.{name}"
        for group in ("algo", "client", "data", "server")
        if isinstance(config[group], DictConfig)
        for name, value in _unresolved(config[group]).items()
        if str(value).startswith(f"${{{_ADAPTABLE}:")
    ]


def _missing_keys(node: dict[str, Any]) -> Iterator[str]:
    """Yield the keys without a value. `OmegaConf.missing_keys` would interpolate `${...}` again."""
    for key, value in node.items():
        if isinstance(value, dict):
            yield from (f"{key}.{inner}" for inner in _missing_keys(value))
        elif value == MISSING:
            yield key


def _refused_key(error: Exception) -> str | None:
    """Return the unknown key that Hydra has refused. Only the error's text holds the whole key."""
    match = re.match(r"Could not override '(?!hydra)([^']+)'", str(error))
    return match[1] if match else None


def _unresolved(node: Any) -> Any:
    """Return plain values that keep their interpolations, so that each job resolves them anew."""
    return OmegaConf.to_container(node, resolve=False)
