"""Converting `Settings` to and from plain dicts. Parsing checks every type and range."""

import re
from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from types import NoneType
from typing import Any

from fedrun.config import catalog
from fedrun.config.schema import Choice, ClientSettings, Settings
from fedrun.config.setting import Setting
from fedrun.config.synonyms import suggest_keys
from fedrun.config.traits import check_traits
from fedrun.errors import UsageError, did_you_mean

_DEFAULTS = Settings()
PART_GROUPS = [choice.config_group for choice in _DEFAULTS.choices]
GROUPS = [*PART_GROUPS, "experiment"]  # all groups whose options are files
_TARGET = Setting(None, "Your class or function, as `module.name`.", (str, NoneType))


def _collect_settings(group: Any, prefix: str = "", **rules: Any) -> dict[str, Setting]:
    settings = {}
    if isinstance(group, Choice):
        doc = f"The name of the chosen part, which `{group.config_group}=` sets."
        settings[f"{prefix}name"] = Setting(group.name, doc, (str,), **rules)
        settings[f"{prefix}_target_"] = replace(_TARGET, only="name=custom", **rules)
    for field in fields(group):
        if is_dataclass(value := getattr(group, field.name)):
            settings |= _collect_settings(value, f"{field.name}.", **field.metadata)
        elif field.metadata:
            settings[prefix + field.name] = Setting.from_field(field)
    return settings


SCHEMA = _collect_settings(_DEFAULTS)


def all_settings() -> dict[str, Setting]:
    return SCHEMA | {
        f"{group}.{key}": setting
        for group in PART_GROUPS
        for key, setting in catalog.settings_of(group).items()
    }


def parse(values: Mapping[str, Any]) -> Settings:
    """Check nested plain values. Paths become absolute, so that a run resumes from anywhere."""
    data, task = values.get("data"), values.get("task", {})
    if isinstance(data, Mapping) and isinstance(task, Mapping) and data.get("task") == "custom":
        # data.task=custom means the same as task=custom.
        values = {**values, "data": {**data, "task": "auto"}, "task": {**task, "name": "custom"}}
    settings: Settings = _parse_group(_DEFAULTS, values, "")
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", settings.device):
        raise UsageError(f"device={settings.device} must be auto, cpu, cuda or cuda:N.")
    if settings.name is not None:
        name_path = Path(settings.name)
        if name_path.is_absolute() or ".." in name_path.parts or not name_path.parts:
            raise UsageError(
                f"name={settings.name} must be a folder inside outputs/. "
                "To write elsewhere, use hydra.run.dir or hydra.sweep.dir."
            )
    if settings.ntk.kernel == "empirical" or settings.ntk.examples:
        settings = replace(settings, ntk=replace(settings.ntk, enabled=True, kernel="empirical"))
    return replace(
        settings,
        client=_with_checked_schedule(settings.client),
        start_from=_absolute(settings.start_from),
        data=replace(settings.data, path=_absolute(settings.data.path)),
        partition=replace(settings.partition, seed=settings.data_seed),
    )


def _with_checked_schedule(client: ClientSettings) -> ClientSettings:
    """Check the milestones, and give `lr_decay` the default of the chosen schedule."""
    milestones = client.milestones or []
    if not all(type(round) is int and round > 0 for round in milestones):
        raise UsageError("client.milestones must list rounds, as in client.milestones=[100,150].")
    if client.schedule == "step" and not milestones:
        raise UsageError("client.schedule=step needs rounds, as in client.milestones=[100,150].")
    default_decay = 0.1 if client.schedule == "step" else 0.99
    return replace(client, lr_decay=client.lr_decay or default_decay)


def with_changes(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    values = nested(settings)
    for key, value in changes.items():
        group, _, name = key.rpartition(".")
        node = values[group] if group else values
        node[name] = value
    return parse(values)


def flat(settings: Settings) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in nested(settings).items():
        if isinstance(value, dict):
            values |= {f"{name}.{key}": inner for key, inner in value.items()}
        else:
            values[name] = value
    return values


def nested(group: Any) -> dict[str, Any]:
    values = {}
    for field in fields(group):
        value = getattr(group, field.name)
        values[field.name] = nested(value) if is_dataclass(value) else deepcopy(value)
    if isinstance(group, Choice):
        del values["config_group"]
        if not group._traits_:
            del values["_traits_"]
        values.update(values.pop("options"))
    return values


def used(settings: Settings) -> dict[str, Any]:
    """Return by dotted key only the settings that the run uses: no Adam settings under SGD."""
    values = flat(settings)
    read_by_model = settings.model.traits.uses_settings

    def is_used(key: str) -> bool:
        group, _, name = key.partition(".")
        if key in read_by_model:
            return True
        if key not in SCHEMA:
            choice = getattr(settings, group)
            if name in choice.known_settings and choice.known_settings[name].for_any_part:
                return values[key] is not None
            return name in choice.declaration.settings or not choice.is_built_in
        selector, _, options = SCHEMA[key].only.partition("=")
        return not selector or values[f"{group}.{selector}"] in options.split(",")

    return {key: value for key, value in values.items() if is_used(key)}


def may_change_on_resume(key: str) -> bool:
    return key.startswith("logger.") or (key in SCHEMA and SCHEMA[key].free)


def affecting_results(settings: Settings) -> dict[str, Any]:
    """Return the flat settings that the results depend on by more than rounding."""
    values = {key: value for key, value in used(settings).items() if not may_change_on_resume(key)}
    # To be safe, a user's argument counts as a budget if a built-in budget has its name.
    budgets = [catalog.traits_of("privacy", name).budget for name in catalog.built_in("privacy")]
    budgets.append(settings.privacy.traits.budget)
    has_budget = any(values.get(f"privacy.{name}") for name in budgets)
    if settings.client.schedule == "cosine" or has_budget:  # Every step depends on `rounds`.
        values["rounds"] = settings.rounds
    return values


def without_defaults(values: Mapping[str, Any]) -> dict[str, Any]:
    """Drop settings that equal their defaults, so runs of different releases compare equal."""
    defaults = {key: setting.default for key, setting in SCHEMA.items()}
    for group in PART_GROUPS:
        if part := catalog.built_in(group).get(values.get(f"{group}.name", "")):
            defaults |= {f"{group}.{key}": value for key, value in part.defaults.items()}
    return {k: v for k, v in values.items() if k not in defaults or defaults[k] != v}


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def unknown_key(key: str, user_keys: Iterable[str] = ()) -> UsageError:
    meant = suggest_keys(key, [*all_settings(), *user_keys, *GROUPS])
    hint = f" Did you mean {' or '.join(meant)}?" if meant else " See fedrun --cfg job for all."
    if (group := key.rpartition(".")[0]) in PART_GROUPS:
        hint += f" (With {group}=custom, an argument of your own code is written +{key}=VALUE.)"
    return UsageError(f"There is no setting {key}.{hint}")


def _parse_group(defaults: Any, values: Any, prefix: str) -> Any:
    if not isinstance(values, Mapping):
        raise UsageError(f"{prefix[:-1]} is a group of settings; set one as {prefix}KEY=VALUE.")
    checked, others = {}, {}
    for name, default in vars(defaults).items():
        if is_dataclass(default):
            checked[name] = _parse_group(default, values.get(name, {}), f"{name}.")
    for name, value in values.items():
        key = f"{prefix}{name}"
        if key in SCHEMA:
            checked[name] = SCHEMA[key].check(key, value)
        elif name not in checked:
            others[name] = value
    group = replace(defaults, **checked)
    if isinstance(group, Choice):
        return _parse_options(group, others)
    if others:
        raise _unknown_nested_key(prefix, *others.popitem())
    return group


def _parse_options(choice: Choice, values: dict[str, Any]) -> Choice:
    """Check the chosen part's name and settings, and fill in its defaults."""
    group, parts = choice.config_group, catalog.built_in(choice.config_group)
    if choice.name not in parts:
        hint = did_you_mean(choice.name, parts) or " For your own code, the name is custom."
        raise UsageError(f"{group}.name={choice.name} is not known.{hint}")
    if not (choice.is_built_in or choice._target_):
        raise UsageError(f"{group}=custom needs {group}._target_=module.name, your own code.")

    traits = check_traits(values.pop(catalog.TRAITS_KEY, {}), f"{group}.{catalog.TRAITS_KEY}")
    declared, options = choice.known_settings, choice.declaration.defaults
    for name, value in values.items():
        if name in declared:
            options[name] = declared[name].check(f"{group}.{name}", value)
            if declared[name].is_path:
                options[name] = _absolute(options[name])
        elif choice.is_built_in:
            raise _unknown_nested_key(f"{group}.", name, value)
        else:
            options[name] = value
    for name, setting in choice.declaration.settings.items():
        if setting.implies_task and options[name] is not None and options["task"] == "auto":
            options["task"] = setting.implies_task
    if choice.is_built_in:  # Only its name is stored, so that its code can move.
        return replace(choice, _target_=None, options=options)
    return replace(choice, _traits_=traits, options=options)


def _unknown_nested_key(prefix: str, name: str, value: Any) -> UsageError:
    inner = next(iter(value), None) if isinstance(value, Mapping) else None
    return unknown_key(f"{prefix}{name}.{inner}" if inner else f"{prefix}{name}")


def _absolute(path: str | None) -> str | None:
    return None if path is None else str(Path(path).expanduser().resolve())
