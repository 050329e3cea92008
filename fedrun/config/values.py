"""Settings to and from plain values, with every type and range checked on the way in."""

import math
import re
import types
from collections.abc import Mapping
from dataclasses import Field, asdict, fields, is_dataclass, replace
from pathlib import Path
from typing import Any, Literal, Union, get_args, get_origin

from fedrun.config.schema import Pluggable, Settings
from fedrun.errors import UsageError, nearest

# The key whose value decides which of a group's settings are in use.
_CHOICE = {"client": "schedule", "server": "optimizer"}
_TYPE_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


def _declared(group: Any, prefix: str = "") -> dict[str, Field]:
    found: dict[str, Field] = {}
    for field in fields(group):
        if is_dataclass(field.type):
            found |= _declared(field.type, f"{field.name}.")
        elif field.metadata:
            found[prefix + field.name] = field
    return found


FIELDS = _declared(Settings)
# Settings of built-in choices. With `custom`, those that were really set go to the user's code.
LENT = [
    key
    for key, field in FIELDS.items()
    if key.startswith(("algo.", "data.", "model."))
    and field.metadata["only"]
    and "custom" not in field.metadata["only"]
]


def parse(values: Mapping[str, Any]) -> Settings:
    """Check nested plain values. Paths become absolute, so that a run resumes from anywhere."""
    settings: Settings = _build(Settings, values, "")
    for name in ("algo", "data", "model"):
        group = getattr(settings, name)
        if group.name == "custom" and not group._target_:
            raise UsageError(f"{name}=custom needs {name}._target_=module.name, your own code.")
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


def nested(settings: Settings) -> dict[str, Any]:
    """What `parse` takes, and what config.yaml holds."""
    values = asdict(settings)
    for name in ("algo", "data", "model"):
        group = values[name]
        options = group.pop("options")
        if group["name"] == "custom":
            values[name] = {k: v for k, v in group.items() if f"{name}.{k}" not in LENT} | options
    return values


def flat(settings: Settings) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in nested(settings).items():
        inner = value.items() if isinstance(value, dict) else None
        values |= {name: value} if inner is None else {f"{name}.{k}": v for k, v in inner}
    return values


def used(settings: Settings) -> dict[str, Any]:
    """The flat settings, less those that belong to an algorithm, model or data set not chosen."""
    values = flat(settings)

    def is_used(key: str) -> bool:
        only = FIELDS[key].metadata["only"] if key in FIELDS else []
        group = key.partition(".")[0]
        choice = values.get(f"{group}.{_CHOICE.get(group, 'name')}")
        return not only or choice in only or (choice == "custom" and key in LENT)

    return {key: value for key, value in values.items() if is_used(key)}


def decisive(settings: Settings) -> dict[str, Any]:
    """The settings that results depend on, beyond rounding."""
    values = {
        key: value
        for key, value in used(settings).items()
        if key not in FIELDS or not FIELDS[key].metadata["free"]
    }
    if settings.client.schedule == "cosine":  # Its every step depends on the run's length.
        values["rounds"] = settings.rounds
    return values


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def spelled(value: Any) -> str:
    """A value as it is typed on the command line."""
    if isinstance(value, list):
        return f"[{','.join(map(spelled, value))}]"
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return str(value)


def allowed(field: Field) -> str:
    """The values that a setting takes, in words."""
    parts: list[str] = []
    for kind in alternatives(field.type):
        if get_origin(kind) is Literal:
            parts += get_args(kind)
        elif kind in (int, float) and field.metadata["range"]:
            parts.append(f"{_TYPE_NAMES[kind]} ({field.metadata['range'].text})")
        else:
            parts.append("null" if kind is types.NoneType else _TYPE_NAMES.get(kind, "a list"))
    return " or ".join([", ".join(parts[:-1]), parts[-1]] if len(parts) > 1 else parts)


def unknown_key(key: str) -> UsageError:
    group, _, leaf = key.rpartition(".")
    same_leaf = [known for known in FIELDS if known.endswith(f".{leaf}")]
    hint = nearest(key, same_leaf) or nearest(key, [*FIELDS, "algo", "data", "model", "partition"])
    if not group and same_leaf:
        hint = f" Did you mean {' or '.join(same_leaf)}?"
    if group in ("algo", "data", "model"):
        hint += f" (With {group}=custom, an argument of your own code is written +{key}=VALUE.)"
    return UsageError(f"There is no setting {key}.{hint or ' See fedrun --cfg job for all.'}")


def _build(group: Any, values: Any, prefix: str) -> Any:
    if not isinstance(values, Mapping):
        raise UsageError(f"{prefix[:-1]} is a group of settings; set one as {prefix}KEY=VALUE.")
    subgroups = {field.name: field.type for field in fields(group) if is_dataclass(field.type)}
    is_custom = issubclass(group, Pluggable) and values.get("name") == "custom"
    arguments: dict[str, Any] = {}
    for name, value in values.items():
        key = f"{prefix}{name}"
        if name in subgroups:
            arguments[name] = _build(subgroups[name], value, f"{key}.")
        elif is_custom and (key in LENT or key not in FIELDS):
            arguments.setdefault("options", {})[name] = value
        elif key in FIELDS:
            arguments[name] = _checked(key, value)
        else:
            inner = next(iter(value), None) if isinstance(value, Mapping) else None
            raise unknown_key(f"{key}.{inner}" if inner else key)
    return group(**arguments)


def _checked(key: str, value: Any) -> Any:
    field = FIELDS[key]
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    for kind in alternatives(field.type):
        if kind in (int, float):
            limits = field.metadata["range"]
            if is_number and math.isfinite(value) and kind(value) == value and limits.holds(value):
                return kind(value)
        elif kind is str and is_number:  # a column or folder called 2024
            return str(value)
        elif get_origin(kind) is list and isinstance(value, list):
            return [str(item) for item in value]
        elif value in get_args(kind) or type(value) is kind:
            return value
    raise UsageError(f"{key}={spelled(value)} must be {allowed(field)}.")


def alternatives(kind: Any) -> tuple[Any, ...]:
    return get_args(kind) if get_origin(kind) in (Union, types.UnionType) else (kind,)


def _absolute(path: str | None) -> str | None:
    return None if path is None else str(Path(path).expanduser().resolve())
