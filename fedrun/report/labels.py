"""Split groups into columns or panels by some settings, and label them by what else differs."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from fedrun.config import values
from fedrun.errors import UsageError, did_you_mean
from fedrun.report.groups import Group
from fedrun.report.titles import METHOD_KEYS, Place, heading, value_of


def split_by(
    groups: list[Group], keys: Sequence[str], is_printed: bool
) -> dict[Place, list[Group]]:
    """Return the groups at each place. A method has the same label at all places.

    With `is_printed`, the places give parts their printed names, such as CIFAR-10.
    """
    by_key = [_values(groups, key, keys, is_printed) for key in keys]
    places = {group: tuple(texts[group] for texts in by_key) for group in groups}
    shown = _keys_of_labels(groups, places, keys)
    orders = [list(dict.fromkeys(texts.values())) for texts in by_key]
    in_order = sorted(groups, key=lambda group: list(map(list.index, orders, places[group])))
    by_place: dict[Place, list[Group]] = {}
    for group in in_order:
        relabelled = replace(group, varied={key: group.varied[key] for key in shown[group]})
        by_place.setdefault(places[group], []).append(relabelled)
    return by_place


def check_keys(groups: list[Group], keys: Sequence[str], option: str) -> None:
    known = setting_keys(groups)
    for key in keys:
        if key == "seed":
            raise UsageError(
                f"{option} seed: a report averages over the seeds. Choose another key."
            )
        if key not in known:
            varied = ", ".join(dict.fromkeys(key for group in groups for key in group.varied))
            advice = did_you_mean(key, known) or f" The runs' labels show {varied}."
            raise UsageError(f"{option} {key}: no group of runs has this setting.{advice}")


def setting_keys(groups: list[Group]) -> set[str]:
    return {key.removesuffix(".name") for group in groups for key in group.settings}


def varied_conditions(groups: list[Group]) -> list[str]:
    """Return the keys in the groups' labels that define the problem, and not the method."""
    keys = (key for group in groups for key in group.varied if _is_condition(group, key))
    return list(dict.fromkeys(keys))


def is_part_of(key: str, keys: Sequence[str]) -> bool:
    """Return whether the key is one of the `keys`, or a setting of a part that they name."""
    return key in keys or key.partition(".")[0] in keys


def unshown_conditions(groups: list[Group]) -> list[str]:
    """Return the conditions that differ between groups whose labels show equal conditions.

    A method can change one by itself, as FedDF does when it takes some rows for the server.
    """
    shown = varied_conditions(groups)
    by_shown: dict[tuple, list[Group]] = {}
    for group in groups:
        by_shown.setdefault(tuple(map(group.varied.get, shown)), []).append(group)
    differing = set()
    for alike in by_shown.values():
        for key in set.intersection(*(group.condition_keys for group in alike)):
            if len({repr(group.settings.get(key)) for group in alike}) > 1:
                differing.add(key.removesuffix(".name"))
    return sorted(differing)


def _is_condition(group: Group, key: str) -> bool:
    return bool({key, f"{key}.name"} & group.condition_keys)


def _values(
    groups: list[Group], key: str, all_keys: Sequence[str], is_printed: bool
) -> dict[Group, str]:
    """Return each group's value of a setting. A part's value includes its conditions that vary."""
    if key not in values.PART_GROUPS:
        return {group: value_of(group, key, is_printed) for group in groups}
    names = {group: value_of(group, key, is_printed) for group in groups}
    others = [other for other in all_keys if other not in values.PART_GROUPS]
    details = [name for name in varied_conditions(groups) if name.startswith(f"{key}.")]

    def place(group: Group) -> Hashable:
        return names[group], *(value_of(group, other, is_printed) for other in others)

    texts = {}
    for name in dict.fromkeys(names.values()):
        alike = [group for group in groups if names[group] == name]
        needed = _distinguishing_keys(alike, details, place)
        for group in alike:
            shown = [
                heading(detail, value_of(group, detail, is_printed), is_printed).removeprefix(
                    f"{key}."
                )
                for detail in needed
            ]
            texts[group] = ", ".join(filter(None, [name, *shown]))
    return {group: texts[group] for group in groups}


def _keys_of_labels(
    groups: list[Group], places: dict[Group, Place], split_keys: Sequence[str]
) -> dict[Group, list[str]]:
    """Return the keys that each label needs. A rate that was tuned for each place is not one."""
    keys = list(dict.fromkeys(key for group in groups for key in group.varied))
    keys = [key for key in keys if key not in split_keys]

    def varies_within_a_place(key: str) -> bool:
        having = [group for group in groups if key in group.varied]
        return _count(having, places.get, [key]) > _count(having, places.get, [])

    # Scores under different conditions must never look alike.
    always = [key for key in varied_conditions(groups) if varies_within_a_place(key)]
    if len({group.settings["method"] for group in groups}) > 1:
        always += METHOD_KEYS[1:] if "method" in keys else METHOD_KEYS[:1]

    def cell(group: Group) -> Hashable:
        return places[group], *(group.varied.get(key) for key in always)

    shown: dict[Group, list[str]] = {}
    for method in dict.fromkeys(group.settings["method"] for group in groups):
        alike = [group for group in groups if group.settings["method"] == method]
        needed = {*always, *_distinguishing_keys(alike, keys, cell)}
        shown |= {g: [key for key in keys if key in needed and key in g.varied] for g in alike}
    return shown


def _distinguishing_keys(
    groups: list[Group], keys: list[str], place: Callable[[Group], Hashable]
) -> list[str]:
    """Return a few of the keys that tell the groups at each place apart as well as all of them."""
    chosen: list[str] = []

    def merit(key: str) -> tuple[int, int]:
        """Of two keys that distinguish equally, take the one with fewer values: a grid's."""
        return _count(groups, place, [*chosen, key]), -_count(groups, lambda _: None, [key])

    while _count(groups, place, chosen) < _count(groups, place, keys):
        chosen.append(max(keys, key=merit))
    return [key for key in keys if key in chosen]


def _count(groups: list[Group], place: Callable[[Group], Hashable], keys: list[str]) -> int:
    return len({(place(group), *map(group.varied.get, keys)) for group in groups})
