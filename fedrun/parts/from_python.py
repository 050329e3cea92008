"""Turn a Python caller's dict of settings and objects into the words of a command line."""

import inspect
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fedrun.config import values
from fedrun.config.compose import Composer
from fedrun.config.overrides import format_override_value
from fedrun.errors import UsageError
from fedrun.parts import objects

Overrides = Sequence[str] | Mapping[str, Any]


def to_overrides(composer: Composer, overrides: Overrides, is_sweep: bool = False) -> list[str]:
    if isinstance(overrides, str):
        raise UsageError('fedrun takes a dict, or a list of overrides such as ["algo=fedpa"].')
    if not isinstance(overrides, Mapping):
        return list(overrides)
    texts, custom_groups = {}, set()
    settings = _with_chosen_groups(dict(_flatten(overrides)))
    if objects.refers_to(settings.get("task"), settings.get("model")):
        raise UsageError(
            "The loss refers to the model, but fedrun trains copies of it, so that term would have "
            "no effect. Compute the term in the model's forward, and return it with the outputs."
        )
    for key, value in settings.items():
        options = list(value) if is_sweep and _is_swept(key, value) else [value]
        if key in values.PART_GROUPS:
            if any(not isinstance(option, str) or option == "custom" for option in options):
                custom_groups.add(key)
            options = [_option_name(composer, key, option) for option in options]
        elif key == "task.metrics":
            options = [objects.target_for(x, key) if callable(x) else x for x in options]
        texts[key] = ",".join(map(format_override_value, _plain_value(key, options)))
    # With ++, Hydra accepts an argument of the user's code, whose key it does not know.
    prefixes = tuple(f"{group}." for group in custom_groups)
    return [f"{'++' if key.startswith(prefixes) else ''}{key}={texts[key]}" for key in texts]


def _flatten(settings: Mapping[str, Any], group: str = "") -> Iterator[tuple[str, Any]]:
    """Yield dotted keys and values. {"algo": {"name": "fedpa"}} chooses algo=fedpa."""
    for name, value in settings.items():
        key = f"{group}.{name}" if group else str(name)
        if key == "data" and isinstance(value, Mapping) and "x_train" not in value:
            splits = {split: rows for split, rows in value.items() if _is_data(split, rows)}
            splits = splits if splits.keys() - {"collate"} else {}
            yield from _flatten({k: v for k, v in value.items() if k not in splits}, key)
            if splits:
                yield key, splits
        elif isinstance(value, Mapping) and key != "data":
            yield from _flatten(value, key)
        elif name == "name" and group in values.GROUPS:
            yield group, value
        else:
            yield key, value


def _is_data(name: str, value: Any) -> bool:
    """Return whether an entry of the dict `data` is a split or `collate`, and not a setting."""
    if name == "collate":
        return True
    is_plain = value is None or isinstance(value, str | int | float | range | os.PathLike)
    if is_plain or name == "_target_":
        return False
    if name in ("train", "val", "test", "server"):
        return True
    if isinstance(value, Mapping | list | tuple):  # It may hold clients' Datasets, or items.
        inner = value.values() if isinstance(value, Mapping) else value[:1]
        return any(getattr(member, "ndim", 0) or _is_data("", member) for member in inner)
    return not hasattr(value, "tolist")


def _with_chosen_groups(settings: dict[str, Any]) -> dict[str, Any]:
    """Let code under GROUP._target_ choose its group, and put data.collate with the Datasets."""
    for group in values.PART_GROUPS:
        target = settings.get(f"{group}._target_")
        if callable(target) and settings.get(group, "custom") == "custom":
            settings[group] = settings.pop(f"{group}._target_")
    data = settings.get("data")
    if "data.collate" in settings and _are_datasets(data):
        splits = data if isinstance(data, Mapping) else {"train": data}
        settings["data"] = {**splits, "collate": settings.pop("data.collate")}
    return settings


def _are_datasets(data: Any) -> bool:
    if isinstance(data, Mapping):
        return "x_train" not in data
    holds_items = hasattr(data, "__iter__") or hasattr(data, "__getitem__")
    return holds_items and not (inspect.isclass(data) or isinstance(data, str))


def _is_swept(key: str, value: Any) -> bool:
    """Return whether `value` lists values to sweep. For a list setting, that is a nested list."""
    if not isinstance(value, list | tuple | range) and getattr(value, "ndim", 0) != 1:
        return False
    takes_list = key in values.all_settings() and list in values.all_settings()[key].types
    return not takes_list or any(isinstance(item, list | tuple) for item in value)


def _plain_value(key: str, value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple | range):
        return [_plain_value(key, item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None or isinstance(value, str | int | float):
        return value
    raise UsageError(f"{key} is no place for an object. Pass the whole part as one.")


def _option_name(composer: Composer, group: str, part: Any) -> str:
    """Return the name that chooses `part`, which is a name, a class, a function or an object."""
    if isinstance(part, str):
        return part
    if isinstance(part, list | tuple):
        raise UsageError(f"{group} has several values. Use fedrun.sweep.")
    if group == "data" and _are_datasets(part):
        option = composer.free_name(group, "datasets")
        return composer.add_option(group, option, objects.target_for_datasets(part, option))
    return composer.add_option(group, objects.name_of(part), objects.target_for(part, group))
