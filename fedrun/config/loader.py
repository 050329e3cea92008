"""Hydra's loader, with caches that make repeated calls in one process several times faster.

Most of Hydra's time goes into finding, parsing and merging the files that a command chooses. That
result is cached, and only overrides of values, such as `client.lr=0.1`, are applied each time.
The caches hold pickles, because Hydra changes its configs and unpickling is the fastest copy.
A launcher imports Hydra's plug-ins anew. A config with their former classes cannot be pickled
after that, and is not cached.
"""

import pickle
import re
from contextlib import suppress
from copy import copy
from pathlib import Path
from typing import Any, Self

from hydra._internal.config_loader_impl import ConfigLoaderImpl, get_overrides_dirname
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.defaults_list import Overrides
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.types import Override
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import DictConfig

from fedrun.config import catalog
from fedrun.config.overrides import parse_override

# Hydra's names for where a config comes from. "schema" means that Python code has stored it.
BUILT_IN, _USER_FOLDER, _PYTHON = "main", "command-line", "schema"
# Hydra reads or fills in these keys itself while it composes.
_KEYS_SET_BY_HYDRA = re.compile(r"hydra($|\.(searchpath|job|runtime|overrides))")
_built_in_files: dict[tuple[str, str], bytes] = {}
# For each list of choices: the composed config, and the user's files as they were then.
_compositions: dict[tuple, tuple[bytes, dict[str, bytes | None]]] = {}


class CachingLoader(ConfigLoaderImpl):
    repository: "_Repository"

    def __init__(self, user_folder: Path | None) -> None:
        search_path = create_config_search_path(str(catalog.CONFIGS))
        if user_folder:
            SourcesRegistry.instance().register(_UserFileSource)
            search_path.prepend(_USER_FOLDER, f"{_UserFileSource.scheme()}://{user_folder}")
        super().__init__(search_path)
        self.repository = _Repository(search_path, user_folder)

    def _load_configuration_impl(  # type: ignore[override]
        self, config_name: str | None, overrides: list[str], run_mode: RunMode, **options: Any
    ) -> DictConfig:
        parsed = [parse_override(line) for line in overrides]
        is_sweep = run_mode != RunMode.RUN or any(item.is_sweep_override() for item in parsed)
        if is_sweep or any(_KEYS_SET_BY_HYDRA.match(item.key_or_group) for item in parsed):
            return super()._load_configuration_impl(config_name, overrides, run_mode, **options)
        value_overrides = Overrides(self.repository, parsed).config_overrides
        choices = [str(item.input_line) for item in parsed if item not in value_overrides]
        config = self._compose_choices(config_name, choices)
        self._apply_overrides_to_config(value_overrides, config)
        _record_command(config.hydra, parsed)
        return config

    def _compose_choices(self, config_name: str | None, choices: list[str]) -> DictConfig:
        """Compose the chosen files, or reuse the result if none of the user's files has changed."""
        repository = self.repository
        key = repository.user_folder, config_name, *choices
        if key in _compositions:
            pickled, texts = _compositions[key]
            if all(repository.read_user_file(path) == text for path, text in texts.items()):
                return pickle.loads(pickled)
        repository.user_texts, repository.providers = {}, set()
        config = super()._load_configuration_impl(config_name, choices, RunMode.RUN)
        # With an interpolation or a setting of Hydra's, a file could depend on the environment.
        all_text = b"".join(text for text in repository.user_texts.values() if text)
        if _PYTHON not in repository.providers and not re.search(rb"\$\{|hydra", all_text):
            with suppress(pickle.PicklingError):
                _compositions[key] = pickle.dumps(config), dict(repository.user_texts)
        return config


class _Repository(ConfigRepository):
    """A repository that parses each built-in file once, and records what it is asked for."""

    def __init__(self, search_path: Any, user_folder: Path | None) -> None:
        super().__init__(search_path)
        self.user_folder = user_folder
        self.user_texts: dict[str, bytes | None] = {}  # None where the user has no such file
        self.providers: set[str] = set()

    def read_user_file(self, config_path: str) -> bytes | None:
        if self.user_folder is None:
            return None
        path = self.user_folder / f"{config_path.removesuffix('.yaml')}.yaml"
        return path.read_bytes() if path.is_file() else None

    def load_config(self, config_path: str) -> ConfigResult | None:
        self.user_texts[config_path] = self.read_user_file(config_path)
        source = self._find_object_source(config_path, ObjectType.CONFIG)
        if source is None:
            return None
        key = source.full_path(), config_path
        if key in _built_in_files:
            return pickle.loads(_built_in_files[key])
        file: Any = super().load_config(config_path)
        self.providers.add(file.provider)
        if file.provider in (BUILT_IN, "hydra"):
            with suppress(pickle.PicklingError):
                _built_in_files[key] = pickle.dumps(file)
        return file

    def __deepcopy__(self, memo: dict) -> Self:
        """Make a shallow copy. Hydra copies a repository only to replace its list of sources."""
        return copy(self)


class _UserFileSource(FileConfigSource):
    """Hydra's source of files, with more lenient rules for the `# @package` header."""

    @staticmethod
    def scheme() -> str:
        return "fedrun"

    def load_config(self, config_path: str) -> ConfigResult:
        result = super().load_config(config_path)
        name = Path(self._normalize_file_name(config_path))
        package = catalog.read_package(self.path / name)
        # An experiment's keys are global. An empty file must not add a group named like its folder.
        if package is None and (name.parent == Path("experiment") or not result.config):
            package = "_global_"
        result.header["package"] = package
        return result


def _record_command(hydra: DictConfig, overrides: list[Override]) -> None:
    task_overrides = [override for override in overrides if not override.is_hydra_override()]
    hydra.overrides.task = [override.input_line for override in task_overrides]
    hydra.overrides.hydra = [other.input_line for other in overrides if other not in task_overrides]
    rules = hydra.job.config.override_dirname
    hydra.job.override_dirname = get_overrides_dirname(task_overrides, **rules)
    hydra.runtime.cwd = str(Path.cwd())
