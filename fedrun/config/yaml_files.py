"""Reading the user's YAML files as they were meant, where Hydra alone would misplace their keys."""

import re
from pathlib import Path

from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra.plugins.config_source import ConfigResult

# Hydra looks for `# @package` in the first line only. Here it may follow `---` and comments.
_PACKAGE = re.compile(r"\ufeff?(?:[ \t-]*(?:#.*)?\n)*?[ \t-]*#\s*@package +(\S+)")


def package_of(text: str) -> str | None:
    """The name in the file's `# @package` header."""
    match = _PACKAGE.match(text)
    return match[1] if match else None


def search_path_of(folder: Path) -> str:
    SourcesRegistry.instance().register(_UsersFiles)
    return f"{_UsersFiles.scheme()}://{folder}"


class _UsersFiles(FileConfigSource):
    @staticmethod
    def scheme() -> str:
        return "fedrun"

    def load_config(self, config_path: str) -> ConfigResult:
        result = super().load_config(config_path)
        name = Path(self._normalize_file_name(config_path))
        package = package_of((self.path / name).read_text(encoding="utf-8"))
        # Otherwise their keys would go into a group named like the folder, which has no settings.
        if package is None and (name.parent == Path("experiment") or not result.config):
            package = "_global_"
        result.header["package"] = package
        return result
