"""From a command line to checked settings, through Hydra. No DictConfig leaves this package."""

import math
import re
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy, deepcopy
from functools import cache, partial
from itertools import chain, count, islice
from typing import Any, NamedTuple

from hydra import version
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.config_store import ConfigNode, ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.core.utils import JobRuntime, setup_globals
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.completion_plugin import CompletionPlugin
from hydra.types import RunMode
from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from fedrun.config import catalog, recipes, values
from fedrun.config.composed import Composed, ComposedSweep, launcher_of
from fedrun.config.loader import BUILT_IN, CachingLoader
from fedrun.config.overrides import as_text, warn_if_respelled
from fedrun.config.own import OwnConfigs
from fedrun.config.schema import Settings
from fedrun.errors import UsageError, nearest
from fedrun.support import console

MOST_JOBS = 10_000
_ADAPTABLE = "adaptable"  # ${adaptable:0.05} in a recipe: a value that may be fitted to the data
_NO_OTHER_SWEEPER = (
    "Only Hydra's basic sweeper is supported; drop hydra/sweeper. To search with Optuna, use\n"
    "  fedrun tune algo=fedavg,fedpa 'client.lr=tag(log,interval(1e-3,1))'"
)


class _Loaded(NamedTuple):
    config: DictConfig
    added: set[str]  # keys that were typed without the + that Hydra needs
    appended: int = 0  # overrides at the end that were not typed

    @property
    def typed(self) -> list[str]:
        lines = _as_typed(self.config.hydra.overrides.task)
        lines = lines[: len(lines) - self.appended]
        return [own.lstrip("+") if values.key_of(own) in self.added else own for own in lines]


class Composer:
    def __init__(self, config_dir: str | None = None, config_name: str | None = None) -> None:
        version.setbase("1.3")
        setup_globals()
        OmegaConf.register_new_resolver(_ADAPTABLE, lambda value: value, replace=True)
        JobRuntime().set("name", "fedrun")
        ConfigStore.instance().repo["schema.yaml"] = _schema()
        self._own = OwnConfigs(config_dir)
        self.loader = CachingLoader(self._own.folder)
        self.config_name = config_name or "config"
        given = {"--config-dir": self._own.folder, "--config-name": config_name}
        self.flags = tuple(f"{flag}={value}" for flag, value in given.items() if value)

    def options(self, group: str) -> list[str]:
        return self.loader.get_group_options(group, ObjectType.CONFIG)

    def add_option(self, group: str, name: str, target: str) -> str:
        """Make the user's code a choice of its group, as a YAML file would. Returns its name."""
        names = chain([name], (f"{name}_{number}" for number in count(2)))
        name = next(own for own in names if own not in self.options(group))
        node: Any = OmegaConf.load(catalog.CONFIGS / group / "custom.yaml")
        node.get(group, node)["_target_"] = target
        ConfigStore.instance().store(name, node, group, "_global_" if group in node else None)
        return name

    def declarations(self, group: str) -> dict[str, catalog.Declaration]:
        """The built-in parts and the user's, by the names that choose them."""
        return catalog.built_in(group) | self._own.parts[group]

    def complete(self, request: str, parse: Callable[[list[str]], Namespace]) -> None:
        """Serve Hydra's shell completion: install=SHELL, uninstall=SHELL or query=SHELL.

        `parse` stands in for Hydra's own parser of arguments, which fails from Python 3.14 on.
        """
        from unittest.mock import patch

        action, _, shell = request.partition("=")
        kinds: list[Any] = Plugins.instance().discover(CompletionPlugin)
        shells = {kind.provides(): kind for kind in kinds}
        if shell not in shells or action not in ("install", "uninstall", "query"):
            raise UsageError(f"Give -sc install=SHELL, with SHELL one of: {', '.join(shells)}.")
        plugin = shells[shell](self.loader)
        with patch("hydra._internal.utils.get_args", parse):
            plugin.query(self.config_name) if action == "query" else getattr(plugin, action)()

    def run(self, overrides: Sequence[str]) -> Composed:
        with self._explained():
            loaded = self._load(overrides, RunMode.RUN)
            if loaded.config.hydra.mode == RunMode.MULTIRUN:
                console.warn("hydra.mode is ignored, so this is one run. Add -m to sweep.")
            return self._composed(loaded, loaded.config.hydra.run.dir)

    def hydra_settings(self, overrides: Sequence[str]) -> dict[str, Any]:
        with self._explained():
            return _as_typed(self._load(overrides, RunMode.RUN).config.hydra)

    def sweep(self, overrides: Sequence[str]) -> "ComposedSweep":
        """Compose and check every job before the first one starts."""
        with self._explained():
            loaded = self._load(overrides, RunMode.MULTIRUN)
            master = loaded.config
            if not master.hydra.sweeper._target_.endswith(".BasicSweeper"):
                raise UsageError(_NO_OTHER_SWEEPER)
            params = _as_typed(master.hydra.sweeper).get("params") or {}
            preset = [f"{k}={v}" for k, v in params.items()]
            parsed = OverridesParser.create(self.loader).parse_overrides([*preset, *loaded.typed])
            if ranged := [own.key_or_group for own in parsed if own.is_interval_sweep()]:
                raise UsageError(f"{ranged[0]} is a range. Search it with fedrun tune, without -m.")
            _check_job_count(parsed)
            jobs, lines = [], BasicSweeper.split_arguments(parsed, None)[0]
            for number, line in enumerate(console.track(lines, "checking jobs", len(lines))):
                job = self._with_recipe(partial(self.loader.load_sweep_config, master), line)
                job.config.hydra.job.num = number
                jobs.append(self._composed(job, job.config.hydra.sweep.subdir))
            if not jobs:
                raise UsageError("The sweep has no jobs: a range() or glob() in it is empty.")
            varied = [override.key_or_group for override in parsed if override.is_sweep_override()]
            return ComposedSweep(jobs, varied, master.hydra.sweep.dir, master, self.loader)

    def _load(self, overrides: Sequence[str], mode: RunMode) -> _Loaded:
        load = partial(self.loader.load_configuration, self.config_name, run_mode=mode)
        compose = self._with_recipe if mode == RunMode.RUN else self._with_own_keys
        loaded = compose(load, [self._own.for_hydra(as_text(own)) for own in overrides])
        for override in overrides:
            warn_if_respelled(override)
        hydra = loaded.config.hydra
        if hydra.callbacks or hydra.job.chdir:
            raise UsageError("hydra.callbacks and hydra.job.chdir are not supported; drop them.")
        is_launched = mode == RunMode.MULTIRUN and launcher_of(loaded.config) != "basic"
        if hydra.job.env_set.keys() - hydra.job.env_copy and not is_launched:
            console.warn("hydra.job.env_set acts only under a launcher. Export the variables.")
        return loaded

    def _with_recipe(
        self, load: Callable[[list[str]], DictConfig], overrides: Sequence[str]
    ) -> _Loaded:
        """A model's recipe also drops the values that were tuned for the data's own model."""
        loaded = self._with_own_keys(load, overrides)
        choices, name = loaded.config.hydra.runtime.choices, recipes.recipe_for(loaded.config)
        if name is None or choices.get(recipes.GROUP, "absent") is not None:
            return loaded
        more = [f"{recipes.GROUP}={name}", *["~tuned"] * ("tuned" in choices)]
        return self._with_own_keys(load, [*overrides, *more])._replace(appended=len(more))

    def _with_own_keys(
        self, load: Callable[[list[str]], DictConfig], overrides: Sequence[str]
    ) -> _Loaded:
        """Compose, with a + before each key that Hydra lacks and one of the user's files has."""
        added: set[str] = set()
        while True:
            lines = [f"+{own}" if own.partition("=")[0] in added else own for own in overrides]
            try:
                return _Loaded(load(lines), added)
            except HydraException as error:
                key = _refused_key(error)
                if key is None or key in added or key not in self._own.keys:
                    raise
                added.add(key)

    def _composed(self, loaded: _Loaded, folder: Any) -> Composed:
        plain = _resolved(loaded.config)
        choices, typed = loaded.config.hydra.runtime.choices, set(map(values.key_of, loaded.typed))
        for group in values.PART_GROUPS:
            if isinstance(plain.get(group), dict):
                self._own.complete(group, plain[group], choices.get(group), loaded.added, typed)
        for_hydra = _as_typed(loaded.config.hydra.overrides.task)
        if "adaptable" not in typed:
            plain["adaptable"] = _adaptable_keys(loaded.config)
        return Composed(values.parse_new(plain), loaded.typed, str(folder) or None, for_hydra)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (HydraException, OmegaConfBaseException, YAMLError) as error:
            text = str(error) or str(error.__cause__)
            if isinstance(error, MissingConfigException) and "/" in (error.missing_cfg_file or ""):
                group, _, option = str(error.missing_cfg_file).rpartition("/")
                known = self.options(group)
                hint = nearest(option, known)
                if option in ("joblib", "submitit_local", "submitit_slurm"):
                    hint = f" Install hydra-{option.partition('_')[0]}-launcher first."
                text = f"There is no {group}={option}.{hint} The choices: {', '.join(known)}."
                text = _NO_OTHER_SWEEPER if group == "hydra/sweeper" else text
            elif key := _refused_key(error):
                raise values.unknown_key(key, self._own.keys) from None
            elif match := re.match(r"Ambiguous value for argument '(.+)'", text):
                text = f"{match[1]} has several values. Add -m to sweep, or write a list as [a,b]."
            elif match := re.match(r"Sweep parameters '(.*interval\(.+)' requires", text):
                text = f"{match[1]} is a range. Search it with fedrun tune."
            raise UsageError(text.split("\n\nConfig search path")[0].strip()) from None


@contextmanager
def hydra_left_as_found() -> Iterator[None]:
    """The caller may be a Hydra application itself."""
    Plugins.instance()  # They store their configs once only, so those must stay.
    store, runtime, base = ConfigStore.instance(), JobRuntime(), version.VersionBase.instance()
    groups = {name: copy(own) if isinstance(own, dict) else own for name, own in store.repo.items()}
    before = groups, deepcopy(runtime.conf), base.version_base
    try:
        yield
    finally:
        store.repo, runtime.conf = before[:2]
        base.version_base = before[2]


def _check_job_count(overrides: Sequence[Override]) -> None:
    """Before Hydra lists the jobs, which for a huge range() would never end."""
    counts = {
        own.key_or_group: sum(1 for _ in islice(own.sweep_iterator(), MOST_JOBS + 1))
        for own in overrides
        if own.is_discrete_sweep()
    }
    if math.prod(counts.values()) > MOST_JOBS:
        raise UsageError(
            f"The sweep over {' and '.join(counts)} has more jobs than the limit of {MOST_JOBS:,}. "
            "Split it; several sweeps may share a name."
        )


@cache
def _schema() -> ConfigNode:
    """Every key for Hydra. A part's are left open, so that it shows whether anything sets them."""
    template = values.nested(Settings())
    for group in values.PART_GROUPS:
        template[group] |= dict.fromkeys(catalog.settings_of(group), MISSING)
        template[group] |= catalog.built_in(group)["custom"].defaults
    return ConfigNode("schema.yaml", OmegaConf.create(template), None, None, BUILT_IN)


def _resolved(config: DictConfig) -> dict[str, Any]:
    """The keys that something has set, as plain values."""
    plain: dict[str, Any] = {}
    current = HydraConfig.instance()  # what ${hydra:runtime.cwd} and its like look up
    before = current.cfg
    try:
        current.cfg = config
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
    """The settings that a recipe marks as adaptable, and that nothing has set since."""
    return [
        f"{group}.{name}"
        for group in ("algo", "client", "data", "server")
        if isinstance(config[group], DictConfig)
        for name, value in _as_typed(config[group]).items()
        if str(value).startswith(f"${{{_ADAPTABLE}:")
    ]


def _missing_keys(node: dict[str, Any]) -> Iterator[str]:
    """OmegaConf's own would read a ${ in the resolved texts once more."""
    for key, value in node.items():
        if isinstance(value, dict):
            yield from (f"{key}.{inner}" for inner in _missing_keys(value))
        elif value == MISSING:
            yield key


def _refused_key(error: Exception) -> str | None:
    match = re.match(r"Could not override '(?!hydra)([^']+)'", str(error))
    return match[1] if match else None


def _as_typed(node: Any) -> Any:
    """Unresolved, so that ${seed} gets each job's own value and not the first one's."""
    return OmegaConf.to_container(node, resolve=False)
