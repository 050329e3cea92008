"""The parts that a folder of YAML files declares. Reading the files imports no part's code.

A part's file names its code in `_target_` and lists its settings under `_settings_`. They are not
plain keys, because Hydra would let plain keys replace the values that a data set's recipe has set.
"""

import re
from copy import deepcopy
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import NoneType
from typing import Any

import yaml
from omegaconf._utils import get_yaml_loader

from fedrun.config.setting import OPEN_EPSILON, Setting
from fedrun.config.traits import Traits, check_traits
from fedrun.errors import UsageError

# A wheel holds the configs inside the package; a checkout holds them beside it.
_PACKAGE = Path(__file__).resolve().parents[1]
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
SETTINGS_KEY, TRAITS_KEY = "_settings_", "_traits_"
_TYPES = {"int": int, "float": float, "bool": bool, "str": str, "list": list, "null": NoneType}
_RULES = {"doc", "above", "at_least", "below", "at_most", "condition"}
_RULES |= {"group_wide", "for_any_part", "implies_task", "is_path"}
# Hydra looks for `# @package` in the first line only. Here it may follow `---` and comments.
_PACKAGE_HEADER = re.compile(r"(?:[ \t-]*(?:#.*)?\n)*?[ \t-]*#\s*@package +(\S+)")


@dataclass(frozen=True)
class Declaration:
    """What one YAML file says about its part, without the files in its defaults list."""

    name: str | None
    target: str | None
    settings: dict[str, Setting]
    plain_keys: list[str]  # keys that have a value but are not declared as settings
    traits: dict[str, Any]  # only those that the file gives

    @property
    def defaults(self) -> dict[str, Any]:
        return {key: setting.default for key, setting in self.settings.items()}


@cache
def built_in(group: str) -> dict[str, Declaration]:
    return declared_in(CONFIGS, group)


@cache
def settings_of(group: str) -> dict[str, Setting]:
    """Return the settings of all built-in parts of the group, with one declaration for each name.

    If several parts declare a name, the first one counts. Parts with group-wide settings go first.
    """
    parts = built_in(group).values()
    leading = [part for part in parts if any(rule.group_wide for rule in part.settings.values())]
    settings: dict[str, Setting] = {}
    for part in [*leading, *parts]:
        for name, setting in part.settings.items():
            settings.setdefault(name, setting)
    return settings


def traits_of(group: str, name: Any) -> Traits:
    declaration = built_in(group).get(str(name))
    return Traits(**declaration.traits) if declaration else Traits()


def declared_in(folder: Path, group: str) -> dict[str, Declaration]:
    nodes = {
        path.relative_to(folder / group).with_suffix("").as_posix(): _read_node(path, group)
        for path in sorted((folder / group).rglob("*.yaml"))
    }
    parts = {}
    for name, node in nodes.items():
        file, settings = f"{folder / group / name}.yaml", {}
        try:
            for key, rules in node.get(SETTINGS_KEY, {}).items():
                if isinstance(rules, str):  # the name of a sibling whose declaration is reused
                    rules = nodes[rules][SETTINGS_KEY][key]
                settings[key] = _make_setting(**rules)
        except (AttributeError, KeyError, TypeError) as error:
            raise UsageError(
                f"{file}: each of its {SETTINGS_KEY} must look like "
                f"mu: {{default: 0.1, at_least: 0, doc: What it means.}} ({error})."
            ) from None
        keys = [key for key in node if key not in ("name", "_target_", SETTINGS_KEY, TRAITS_KEY)]
        traits = check_traits(node.get(TRAITS_KEY, {}), file)
        parts[name] = Declaration(node.get("name"), node.get("_target_"), settings, keys, traits)
    return parts


def read_package(path: Path) -> str | None:
    match = _PACKAGE_HEADER.match(path.read_text(encoding="utf-8-sig"))
    return match[1] if match else None


def _read_node(path: Path, group: str) -> dict[str, Any]:
    """Return the file's keys for its group. Hydra reports a malformed file once it is chosen."""
    try:
        content = deepcopy(_parse_yaml(path.read_text(encoding="utf-8")))
    except (OSError, ValueError, yaml.YAMLError):
        return {}
    if isinstance(content, dict) and read_package(path) == "_global_":
        content = content.get(group)
    return content if isinstance(content, dict) else {}


@cache
def _parse_yaml(text: str) -> Any:
    """Parse OmegaConf's dialect, in which 1e-3 is a number, without building its slow nodes."""
    return yaml.load(text, get_yaml_loader())


def _make_setting(default: Any, type: Any = (), choices: Any = (), **rules: Any) -> Setting:
    """Build a setting. Its type defaults to that of `default`, or to any type if that is None."""
    if unknown := rules.keys() - _RULES:
        raise KeyError(min(unknown))
    condition = rules.get("condition")
    if condition not in (None, True, False, OPEN_EPSILON) and condition not in built_in("task"):
        raise TypeError("condition must be true or false")
    types = [_TYPES[name] for name in ([type] if isinstance(type, str) else type)]
    if default is None:
        if not types and not choices:
            types = list(_TYPES.values())
        if NoneType not in types:
            types.append(NoneType)
    elif not types and default not in choices:
        types = [default.__class__]
    return Setting(default, types=tuple(types), choices=tuple(choices), **rules)
