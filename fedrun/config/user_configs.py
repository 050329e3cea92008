"""The user's folder of YAML files, given by --config-dir."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from fedrun.config import catalog
from fedrun.config.setting import Setting
from fedrun.config.values import PART_GROUPS, key_of
from fedrun.errors import UsageError
from fedrun.support import console


class UserConfigs:
    """What the user's YAML files declare. A run stores it, and so resumes without these files."""

    def __init__(self, config_dir: str | None) -> None:
        self.folder = folder = None if config_dir is None else _check_folder(config_dir)
        self.parts = {
            group: catalog.declared_in(folder, group) if folder else {} for group in PART_GROUPS
        }
        self.replaced = [path for path in _built_in_files() if folder and (folder / path).exists()]
        self._announced: set[str] = set()

    @property
    def keys(self) -> list[str]:
        return [
            f"{group}.{name}"
            for group, parts in self.parts.items()
            for part in parts.values()
            for name in [*part.settings, *part.plain_keys]
        ]

    def traits(self, group: str, chosen: str, typed: list[str]) -> dict[str, Any]:
        """Return the `_traits_` in the user's YAML file, unless the command sets another class."""
        if chosen not in self.parts[group] or f"{group}._target_" in map(key_of, typed):
            return {}
        return self.parts[group][chosen].traits

    def announce_replacements(self, choices: Mapping[str, str]) -> None:
        """Say once which of the user's files and settings win over built-in ones of that name."""
        names = list(self.replaced)
        for group, parts in self.parts.items():
            if part := parts.get(choices.get(group, "")):
                shared = [name for name in part.settings if name in catalog.settings_of(group)]
                names += [f"{group}.{name}" for name in shared]
        if new := [name for name in names if name not in self._announced]:
            console.notify(f"Yours replaces the built-in one: {', '.join(new)}.", "note")
            self._announced.update(new)

    def finish_group(
        self, group: str, node: dict[str, Any], chosen: str, added: set[str], typed: list[str]
    ) -> None:
        """Apply the user's declarations to `node`, which holds one group's composed keys.

        `typed` holds the command's overrides, and `added` their keys that only user files declare.
        """
        parts, inherited = self.parts[group], node.pop(catalog.SETTINGS_KEY, {})
        node.pop(catalog.TRAITS_KEY, None)  # Hydra has merged those of the defaults list into it.
        declared: dict[str, Setting] = {}
        if chosen in parts:
            for part in [*parts.values(), parts[chosen]]:  # The chosen file's declarations win.
                declared |= {key: rule for key, rule in part.settings.items() if key in inherited}
        for name in list(node):
            if f"{group}.{name}" in added and name not in declared:
                del node[name]  # It belongs to another of the user's parts.
        for name, setting in declared.items():
            node[name] = setting.check(f"{group}.{name}", node.get(name, setting.default))

        built_in_targets = [part.target for part in catalog.built_in(group).values()]
        has_user_code = node.get("_target_") not in (None, *built_in_targets)
        is_typed = f"{group}._target_" in map(key_of, typed)
        if has_user_code and node.get("name") != "custom" and not is_typed:
            if chosen in parts:
                node["name"] = "custom"
            else:
                console.warn(
                    f"{group}._target_={node['_target_']} is unused, since "
                    f"{group}={node.get('name')} is chosen. Choose {group}=custom to run it."
                )
        if traits := self.traits(group, chosen, typed):
            if node.get("name") != "custom":
                raise UsageError(f"{group}={chosen} has _traits_, so it needs a _target_ of yours.")
            node[catalog.TRAITS_KEY] = traits


@cache
def _built_in_files() -> list[str]:
    paths = sorted(catalog.CONFIGS.rglob("*.yaml"))
    return [path.relative_to(catalog.CONFIGS).as_posix() for path in paths]


def _check_folder(config_dir: str) -> Path | None:
    folder = Path(config_dir).expanduser().resolve()
    if not folder.is_dir():
        raise UsageError(f"--config-dir {config_dir}: there is no such folder.")
    if folder == catalog.CONFIGS:
        return None
    if (folder / "config.yaml").exists():
        raise UsageError(
            f"{folder / 'config.yaml'} would hide fedrun's list of groups. Rename it, start it "
            "with `defaults: [config, _self_]`, and choose it with --config-name."
        )
    return folder
