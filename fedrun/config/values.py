"""Settings to and from plain values, with every type and range checked on the way in."""

import re
import types
from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import Field, fields, is_dataclass, replace
from pathlib import Path
from typing import Any, Literal, Union, get_args, get_origin

from fedrun.config import catalog
from fedrun.config.former import with_former_values
from fedrun.config.schema import Choice, Settings
from fedrun.config.setting import Setting
from fedrun.config.synonyms import meant_by
from fedrun.errors import UsageError, nearest

_DEFAULTS = Settings()
PART_GROUPS = [choice.group for choice in _DEFAULTS.choices]
GROUPS = [*PART_GROUPS, "partition", "experiment"]  # whose choices are files
_TARGET = Setting(None, "Your class or function, as `module.name`.", (str, types.NoneType))


def _from_field(field: Field) -> Setting:
    is_union = get_origin(field.type) in (Union, types.UnionType)
    kinds: tuple[Any, ...] = get_args(field.type) if is_union else (field.type,)
    plain = tuple(kind for kind in kinds if get_origin(kind) is not Literal)
    choices = tuple(word for kind in kinds for word in get_args(kind))
    return Setting(field.default, types=plain, choices=choices, **field.metadata)


def _declared(group: Any, prefix: str = "") -> dict[str, Setting]:
    found = {}
    if isinstance(group, Choice):
        found[f"{prefix}name"] = Setting(group.name, f"Set by `{group.group}=`.", (str,))
        found[f"{prefix}_target_"] = replace(_TARGET, only="name=custom")
    for field in fields(group):
        if is_dataclass(value := getattr(group, field.name)):
            found |= _declared(value, f"{field.name}.")
        elif field.metadata:
            found[prefix + field.name] = _from_field(field)
    return found


SCHEMA = _declared(_DEFAULTS)


def known() -> dict[str, Setting]:
    """The schema's settings and those of all built-in parts."""
    return SCHEMA | {
        f"{group}.{key}": setting
        for group in PART_GROUPS
        for key, setting in catalog.settings_of(group).items()
    }


def parse(stored: dict[str, Any]) -> Settings:
    """Settings that were stored, by this release or an earlier one."""
    return parse_new(with_former_values(stored))


def parse_new(values: Mapping[str, Any]) -> Settings:
    """Check nested plain values. Paths become absolute, so that a run resumes from anywhere."""
    settings: Settings = _build(_DEFAULTS, _with_task_chosen(values), "")
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", settings.device):
        raise UsageError(f"device={settings.device} must be auto, cpu, cuda or cuda:N.")
    if settings.name is not None:
        name_path = Path(settings.name)
        if name_path.is_absolute() or ".." in name_path.parts or not name_path.parts:
            raise UsageError(
                f"name={settings.name} must be a folder inside outputs/. "
                "To write elsewhere, use hydra.run.dir or hydra.sweep.dir."
            )
    return replace(
        settings,
        start_from=_absolute(settings.start_from),
        data=replace(settings.data, path=_absolute(settings.data.path)),
        partition=replace(settings.partition, seed=settings.data_seed),
    )


def changed(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    """The settings with new values for some dotted keys."""
    values = nested(settings)
    for key, value in changes.items():
        group, _, name = key.rpartition(".")
        (values[group] if group else values)[name] = value
    return parse_new(values)


def flat(settings: Settings) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in nested(settings).items():
        if isinstance(value, dict):
            values |= {f"{name}.{key}": inner for key, inner in value.items()}
        else:
            values[name] = value
    return values


def nested(group: Any) -> dict[str, Any]:
    """What `parse` takes, and what config.yaml holds."""
    values = {}
    for field in fields(group):
        value = getattr(group, field.name)
        values[field.name] = nested(value) if is_dataclass(value) else deepcopy(value)
    if isinstance(group, Choice):
        del values["group"]
        values.update(values.pop("options"))
    return values


def used(settings: Settings) -> dict[str, Any]:
    """The flat settings, less those that belong to a part or an optimiser that is not chosen."""
    values = flat(settings)

    def is_used(key: str) -> bool:
        group, _, name = key.partition(".")
        if key in settings.model.traits.uses_settings:
            return True
        if key not in SCHEMA:
            choice = getattr(settings, group)
            return name in choice.declaration.settings or not choice.is_built_in
        neighbour, _, users = SCHEMA[key].only.partition("=")
        return not neighbour or values[f"{group}.{neighbour}"] in users.split(",")

    return {key: value for key, value in values.items() if is_used(key)}


def is_free(key: str) -> bool:
    """Whether the setting may change when a run resumes."""
    return key.startswith("logger.") or (key in SCHEMA and SCHEMA[key].free)


def decisive(settings: Settings) -> dict[str, Any]:
    """The settings that results depend on, beyond rounding."""
    values = {key: value for key, value in used(settings).items() if not is_free(key)}
    # Every step depends on the run's length under these.
    if settings.client.schedule == "cosine" or values.get("privacy.epsilon"):
        values["rounds"] = settings.rounds
    return values


def without_defaults(values: Mapping[str, Any]) -> dict[str, Any]:
    """Flat settings in a form that stays the same when a release adds a setting."""
    defaults = {key: setting.default for key, setting in SCHEMA.items()}
    for group in PART_GROUPS:
        if part := catalog.built_in(group).get(values.get(f"{group}.name", "")):
            defaults |= {f"{group}.{key}": value for key, value in part.defaults.items()}
    return {k: v for k, v in values.items() if k not in defaults or defaults[k] != v}


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def unknown_key(key: str, own: Iterable[str] = ()) -> UsageError:
    """`own` are the keys of the user's YAML files."""
    meant = meant_by(key, [*known(), *own, *GROUPS])
    hint = f" Did you mean {' or '.join(meant)}?" if meant else " See fedrun --cfg job for all."
    if (group := key.rpartition(".")[0]) in PART_GROUPS:
        hint += f" (With {group}=custom, an argument of your own code is written +{key}=VALUE.)"
    return UsageError(f"There is no setting {key}.{hint}")


def _with_task_chosen(values: Mapping[str, Any]) -> Mapping[str, Any]:
    """data.task=custom is another way to say task=custom."""
    data, task = values.get("data"), values.get("task", {})
    if isinstance(data, Mapping) and isinstance(task, Mapping) and data.get("task") == "custom":
        return {**values, "data": {**data, "task": "auto"}, "task": {**task, "name": "custom"}}
    return values


def _build(defaults: Any, values: Any, prefix: str) -> Any:
    """A group of the same kind as `defaults`."""
    if not isinstance(values, Mapping):
        raise UsageError(f"{prefix[:-1]} is a group of settings; set one as {prefix}KEY=VALUE.")
    subgroups = {name: own for name, own in vars(defaults).items() if is_dataclass(own)}
    checked = {
        name: _build(own, values.get(name, {}), f"{name}.") for name, own in subgroups.items()
    }
    others = {}
    for name, value in values.items():
        key = f"{prefix}{name}"
        if key in SCHEMA:
            checked[name] = SCHEMA[key].checked(key, value)
        elif name not in subgroups:
            others[name] = value
    group = replace(defaults, **checked)
    if isinstance(group, Choice):
        return _with_options(group, others)
    if others:
        raise _unknown(prefix, *others.popitem())
    return group


def _with_options(choice: Choice, given: dict[str, Any]) -> Choice:
    group, parts = choice.group, catalog.built_in(choice.group)
    if choice.name not in parts:
        hint = nearest(choice.name, parts) or " For your own code, the name is custom."
        raise UsageError(f"{group}.name={choice.name} is not known.{hint}")
    if not (choice.is_built_in or choice._target_):
        raise UsageError(f"{group}=custom needs {group}._target_=module.name, your own code.")

    # A sibling's setting is unused here, so that one sweep can hold both.
    siblings = catalog.settings_of(group) if choice.is_built_in else {}
    declared = siblings | choice.declaration.settings
    options = choice.declaration.defaults
    for name, value in given.items():
        if name in declared:
            options[name] = declared[name].checked(f"{group}.{name}", value)
        elif choice.is_built_in:
            raise _unknown(f"{group}.", name, value)
        else:
            options[name] = value
    # A built-in part goes by its name alone, so that stored runs survive its code's moving.
    target = None if choice.is_built_in else choice._target_
    return replace(choice, _target_=target, options=options)


def _unknown(prefix: str, name: str, value: Any) -> UsageError:
    inner = next(iter(value), None) if isinstance(value, Mapping) else None
    return unknown_key(f"{prefix}{name}.{inner}" if inner else f"{prefix}{name}")


def _absolute(path: str | None) -> str | None:
    return None if path is None else str(Path(path).expanduser().resolve())
