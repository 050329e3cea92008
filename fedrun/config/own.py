"""The user's folder of YAML files, given by --config-dir."""

from pathlib import Path
from typing import Any

from fedrun.config import catalog, released
from fedrun.config.setting import Setting
from fedrun.config.values import PART_GROUPS
from fedrun.errors import UsageError
from fedrun.support import console


class OwnConfigs:
    """What its files declare goes into each run's settings, so a stored run does without them."""

    def __init__(self, config_dir: str | None) -> None:
        self.folder = None if config_dir is None else _checked_folder(config_dir)
        self.parts = {
            group: catalog.declared_in(self.folder, group) if self.folder else {}
            for group in PART_GROUPS
        }

    @property
    def keys(self) -> list[str]:
        """Those that its files declare or set."""
        return [
            f"{group}.{name}"
            for group, parts in self.parts.items()
            for part in parts.values()
            for name in [*part.settings, *part.plain_keys]
        ]

    def for_hydra(self, override: str) -> str:
        """+task=NAME still adds a file of the user's own group, though fedrun has that group."""
        key, _, name = override.partition("=")
        is_added_group = key.startswith("+") and name in self.parts.get(key[1:], {})
        return f"{key}@_global_={name}" if is_added_group else override

    def complete(
        self, group: str, node: dict[str, Any], chosen: str, added: set[str], typed: set[str]
    ) -> None:
        """Finish a group's composed keys. `added` are those that only these files know."""
        parts, inherited = self.parts[group], node.pop(catalog.SETTINGS_KEY, {})
        node.pop(catalog.TRAITS_KEY, None)
        declared: dict[str, Setting] = {}
        for part in [*parts.values(), parts[chosen]] if chosen in parts else []:
            declared |= {name: own for name, own in part.settings.items() if name in inherited}
        for name in [name for name in node if f"{group}.{name}" in added and name not in declared]:
            del node[name]  # It belongs to a sibling.
        for name, setting in declared.items():
            node[name] = setting.checked(f"{group}.{name}", node.get(name, setting.default))

        ours = [None, *(part.target for part in catalog.built_in(group).values())]
        if (
            node.get("_target_") in ours
            or node.get("name") == "custom"
            or f"{group}._target_" in typed
        ):
            return
        if chosen in parts:
            node["name"] = "custom"
        else:
            console.warn(
                f"{group}._target_={node['_target_']} is unused, since {group}={node.get('name')} "
                f"is chosen. Choose {group}=custom to run it."
            )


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
