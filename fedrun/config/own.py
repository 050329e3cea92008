"""The user's folder of YAML files, given by --config-dir."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedrun.config import catalog, released
from fedrun.config.values import PART_GROUPS
from fedrun.errors import UsageError


class OwnConfigs:
    """What its files declare goes into each run's settings, so a stored run does without them."""

    def __init__(self, config_dir: str | None) -> None:
        self.folder = None if config_dir is None else _checked_folder(config_dir)
        self._parts = {
            group: catalog.declared_in(self.folder, group) if self.folder else {}
            for group in PART_GROUPS
        }

    def declares(self, key: str) -> bool:
        group, _, name = key.partition(".")
        parts = self._parts.get(group, {}).values()
        return any(name in part.settings or name in part.plain_keys for part in parts)

    def complete(self, plain: dict[str, Any], choices: Mapping[str, str], added: set[str]) -> None:
        """Check and fill in the chosen files' settings. Of `added`, drop those of other files."""
        for group, parts in self._parts.items():
            node, part = plain.get(group), parts.get(choices.get(group, ""))
            if not isinstance(node, dict):
                continue
            declared = part.settings if part else {}
            for name in list(node):
                if f"{group}.{name}" in added and name not in declared:
                    del node[name]
            for name, setting in declared.items():
                node[name] = setting.checked(f"{group}.{name}", node.get(name, setting.default))
            if part and part.target and not part.name:
                node["name"] = "custom"


def _checked_folder(config_dir: str) -> Path | None:
    folder = Path(config_dir).expanduser().resolve()
    if not folder.is_dir():
        raise UsageError(f"--config-dir {config_dir}: there is no such folder.")
    if folder == catalog.CONFIGS:
        return None
    for shipped in catalog.CONFIGS.rglob("*.yaml"):
        name = shipped.relative_to(catalog.CONFIGS)
        if released.has_config(name.with_suffix("").as_posix()) and (folder / name).exists():
            raise UsageError(f"{folder / name} has the name of a built-in config. Rename it.")
    return folder
