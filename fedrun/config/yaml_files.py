"""Reading the user's YAML files as they were meant, where Hydra alone would misplace their keys."""

import re
from pathlib import Path

from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra.plugins.config_source import ConfigResult

# Hydra looks for `# @package` in the first line only. Here it may follow `---` and comments.
_PACKAGE = re.compile(r"(?:[ \t-]*(?:#.*)?\n)*?[ \t-]*#\s*@package +(\S+)")


def read_package(path: Path) -> str | None:
    """Return the name in the file's `# @package` header, if it has one."""
    match = _PACKAGE.match(path.read_text(encoding="utf-8-sig"))
    return match[1] if match else None


def search_path_of(folder: Path) -> str:
    """Return the entry of Hydra's search path that reads this folder as a user's."""
    SourcesRegistry.instance().register(_UserFileSource)
    return f"{_UserFileSource.scheme()}://{folder}"


class _UserFileSource(FileConfigSource):
    """Hydra's source of files, with more lenient rules for the `# @package` header."""

    @staticmethod
    def scheme() -> str:
        return "fedrun"

    def load_config(self, config_path: str) -> ConfigResult:
        result = super().load_config(config_path)
        name = Path(self._normalize_file_name(config_path))
        package = read_package(self.path / name)
        # An experiment's keys are global. An empty file must not add a group named like its folder.
        if package is None and (name.parent == Path("experiment") or not result.config):
            package = "_global_"
        result.header["package"] = package
        return result
