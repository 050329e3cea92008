"""Decide which settings are conditions: those that define the problem and must not be tuned.

A search over a condition would only find the easiest problem. So settings are chosen, and methods
are compared, only among runs whose conditions are equal.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

from fedrun.config import catalog, values
from fedrun.config.schema import Choice, Settings
from fedrun.config.setting import OPEN_EPSILON

# In these groups, a setting is a condition unless it declares otherwise.
_GROUPS = ("data", "partition", "task", "participation", "compress", "attack", "privacy")


def keys(settings: Settings, by_user: Mapping[str, bool | str]) -> set[str]:
    """Return the keys of the run's conditions. `by_user` is the result of `declared_by_user`."""
    declared = {key: setting.condition for key, setting in values.SCHEMA.items()}
    for choice in settings.choices:
        for name, setting in choice.known_settings.items():
            declared[f"{choice.config_group}.{name}"] = setting.condition
    declared |= by_user
    circumstances = {settings.task.name, settings.data.task}
    privacy = settings.privacy
    if not privacy.traits.changes_nothing and not privacy.options.get(privacy.traits.budget):
        circumstances.add(OPEN_EPSILON)
        declared |= dict.fromkeys(privacy.traits.epsilon_depends_on, True)

    def is_condition(key: str) -> bool:
        rule = declared.get(key)
        if rule is None:
            return key.partition(".")[0] in _GROUPS
        return rule is True or rule in circumstances

    return set(filter(is_condition, values.used(settings)))


def user_condition_parts(settings: Settings) -> list[Choice]:
    return [
        part for part in settings.choices if part.config_group in _GROUPS and not part.is_built_in
    ]


def declared_by_user(settings: Settings, flags: Sequence[str]) -> dict[str, bool | str]:
    """Return, by key, the `condition` fields that --config-dir declares for the chosen parts."""
    folder = dict(flag.split("=", 1) for flag in flags).get("--config-dir")
    if folder is None:
        return {}
    return {
        f"{choice.config_group}.{name}": setting.condition
        for choice in settings.choices
        for part in catalog.declared_in(Path(folder), choice.config_group).values()
        for name, setting in part.settings.items()
        if part.target == choice.target and setting.condition is not None
    }
