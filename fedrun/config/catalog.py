"""The parts that a folder of YAML files declares. Reading them imports none of their code.

A part's file names its code in `_target_` and lists its settings under `_settings_`. They are not
plain keys, because Hydra would let those replace what a data set's recipe has chosen.
"""

from copy import deepcopy
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import NoneType
from typing import Any

import yaml
from omegaconf._utils import get_yaml_loader

from fedrun.config import released
from fedrun.config.setting import CIRCUMSTANCES, Setting
from fedrun.config.traits import Traits
from fedrun.config.yaml_files import package_of
from fedrun.errors import UsageError

# A wheel holds the configs inside the package; a checkout holds them beside it.
_PACKAGE = Path(__file__).resolve().parents[1]
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
SETTINGS_KEY, TRAITS_KEY = "_settings_", "_traits_"
_TYPES: dict[str, type] = {kind.__name__: kind for kind in (int, float, bool, str, list)}
_TYPES["null"] = NoneType


@dataclass(frozen=True)
class Declaration:
    name: str | None
    target: str | None
    settings: dict[str, Setting]
    plain_keys: list[str]  # given a value, and not declared
    traits: Traits

    @property
    def defaults(self) -> dict[str, Any]:
        return {key: setting.default for key, setting in self.settings.items()}


@cache
def built_in(group: str) -> dict[str, Declaration]:
    return declared_in(CONFIGS, group)


@cache
def settings_of(group: str) -> dict[str, Setting]:
    """All that the group's built-in parts declare. Of several of one name, the oldest counts."""
    parts, found = built_in(group), dict[str, Setting]()
    for name in sorted(parts, key=lambda name: not released.has_config(f"{group}/{name}")):
        for key, setting in parts[name].settings.items():
            found.setdefault(key, setting)
    return found


def traits_of(group: str, name: Any) -> Traits:
    """Return a built-in part's traits, or the defaults if no part has that name."""
    declaration = built_in(group).get(str(name))
    return declaration.traits if declaration else Traits()


def declared_in(folder: Path, group: str) -> dict[str, Declaration]:
    """By the file's name."""
    nodes = {
        path.relative_to(folder / group).with_suffix("").as_posix(): _node(path, group)
        for path in sorted((folder / group).rglob("*.yaml"))
    }
    parts = {}
    for stem, node in nodes.items():
        try:
            settings = {
                # A sibling's name in place of a declaration means the one that it has.
                key: _setting(**(nodes[own][SETTINGS_KEY][key] if isinstance(own, str) else own))
                for key, own in node.get(SETTINGS_KEY, {}).items()
            }
        except (AttributeError, KeyError, TypeError) as error:
            raise UsageError(
                f"{folder / group / stem}.yaml: each of its {SETTINGS_KEY} must look like "
                f"mu: {{default: 0.1, at_least: 0, doc: What it means.}} ({error})."
            ) from None
        keys = [key for key in node if key not in ("name", "_target_", SETTINGS_KEY, TRAITS_KEY)]
        traits = Traits(**node.get(TRAITS_KEY, {}))
        parts[stem] = Declaration(node.get("name"), node.get("_target_"), settings, keys, traits)
    return parts


def _node(path: Path, group: str) -> dict[str, Any]:
    """The file's keys for its group. If it is malformed, Hydra says so once it is chosen."""
    try:
        text = path.read_text(encoding="utf-8")
        content: Any = deepcopy(_parse_yaml(text))
    except (OSError, ValueError, yaml.YAMLError):
        return {}
    if isinstance(content, dict) and package_of(text) == "_global_":
        content = content.get(group)
    return content if isinstance(content, dict) else {}


@cache
def _parse_yaml(text: str) -> Any:
    # This is OmegaConf's dialect, in which 1e-3 is a number, without the cost of its nodes.
    return yaml.load(text, get_yaml_loader())


def _setting(default: Any, type: Any = (), choices: Any = (), **rest: Any) -> Setting:
    """The default gives the type, unless it is null or one of the choices."""
    if unknown := rest.keys() - {"doc", "above", "at_least", "below", "at_most", "condition"}:
        raise KeyError(min(unknown))
    if rest.get("condition") not in (None, True, False, *CIRCUMSTANCES):
        raise TypeError("condition must be true or false")
    types = [_TYPES[name] for name in ([type] if isinstance(type, str) else type)]
    if default is None:
        types = [*(types or ([] if choices else _TYPES.values())), NoneType]
        types = list(dict.fromkeys(types))
    elif not types and default not in choices:
        types = [default.__class__]
    return Setting(default, types=tuple(types), choices=tuple(choices), **rest)
