"""Name methods, parts and settings in headings and legends.

A printed name is the one that papers use, such as FedAvg for `fedavg`.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fedrun.config import values
from fedrun.config.setting import format_value
from fedrun.errors import UsageError, did_you_mean
from fedrun.report.groups import Group
from fedrun.support.tags import format_label

Place = tuple[str, ...]  # a column or a panel: the value of each key, or "" where it is unused
METHOD_KEYS = ("algo", "method")
_WHOLE_FLOAT = re.compile(r"(?<=\d)\.0$")


def rename(groups: list[Group], new_names: dict[str, str]) -> None:
    """Give methods and parts other printed names."""
    known = {_part_name(group, key, False) for group in groups for key in values.PART_GROUPS}
    known |= {text for group in groups for text in group.varied.values()}
    if unknown := new_names.keys() - known:
        name = min(unknown)
        advice = did_you_mean(name, known) or " Give the name that the terminal's table shows."
        raise UsageError(f"--rename: nothing is called {name}.{advice}")
    for group in groups:
        group.new_names = new_names


def with_printed_names(group: Group) -> Group:
    return replace(group, varied={k: _printed(group, k, v) for k, v in group.varied.items()})


def heading(key: str, value: str, is_printed: bool) -> str:
    """Return a setting with its value, as the title of a column or a panel."""
    if not value or key in ("data", "model", "partition", *METHOD_KEYS):
        return value  # These parts' names speak for themselves, unlike "none" or "median".
    if not is_printed:
        return f"{key}={value}"
    return f"{format_label(key)} = {_WHOLE_FLOAT.sub('', value)}"


def headings(keys: Sequence[str], place: Place, is_printed: bool) -> list[str]:
    if keys and not any(place):
        return [*[""] * (len(keys) - 1), f"no {format_label(keys[-1]) if is_printed else keys[-1]}"]
    return [heading(key, value, is_printed) for key, value in zip(keys, place, strict=True)]


def title(keys: Sequence[str], place: Place) -> str:
    return ", ".join(filter(None, headings(keys, place, is_printed=True)))


def legend(group: Group) -> str:
    """Return the group's label for a plot. A part's name stands alone, before its settings."""
    varied, texts = with_printed_names(group).varied, []
    for key, value in varied.items():
        part, _, name = key.partition(".")
        if key in values.PART_GROUPS and value != "none":
            texts.append(value)
        else:
            texts.append(heading(name if name and part in varied else key, value, is_printed=True))
    return ", ".join(texts)


def value_of(group: Group, key: str, is_printed: bool) -> str:
    if key in values.PART_GROUPS:
        return _part_name(group, key, is_printed)
    return _setting_text(group, key)


def _printed(group: Group, key: str, text: str) -> str:
    if text in group.new_names:
        return group.new_names[text]
    settings = group.example.job.settings
    part = "algo" if key == "method" and not settings.label else key
    if part not in values.PART_GROUPS:
        return text
    return getattr(settings, part).traits.printed_name or text


def _setting_text(group: Group, key: str) -> str:
    if key in group.varied:
        return group.varied[key]
    if key == "data.path":  # The group's settings hold a hash in its place.
        return Path(group.example.job.settings.data.path or "").name
    return format_value(group.settings[key]) if key in group.settings else ""


def _part_name(group: Group, key: str, is_printed: bool) -> str:
    """Return the part's name. The user's own data or model goes by its function or its file."""
    choice = getattr(group.example.job.settings, key)
    name = group.settings.get(f"{key}.name", "")
    if name == "custom":
        name = choice.target.rpartition(".")[2]
    elif key == "data" and choice.is_built_in and choice.path and not choice.traits.printed_name:
        name = Path(choice.path).name
    return _printed(group, key, name) if is_printed else name
