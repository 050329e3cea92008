"""Which settings are conditions: parts of the problem, as opposed to things to tune.

A search over a condition would only find the easiest problem. So settings are chosen, and methods
compared, among runs whose conditions are equal.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

from fedrun.config import catalog, values
from fedrun.config.schema import Choice, Settings

# In these groups, a setting is a condition unless it declares otherwise.
_GROUPS = ("data", "partition", "task", "participation", "compress", "attack", "privacy")


def keys(settings: Settings, by_user: Mapping[str, bool | str]) -> set[str]:
    """The run's conditions. `by_user` is the result of `declared_by_user`."""
    declared = {key: setting.condition for key, setting in values.SCHEMA.items()}
    for choice in settings.choices:
        siblings = catalog.settings_of(choice.group) if choice.is_built_in else {}
        for name, setting in (siblings | choice.declaration.settings).items():
            declared[f"{choice.group}.{name}"] = setting.condition
    # Each aggregator gets its own best settings, and its own options are tuned with them.
    declared |= {"aggregate.name": True, "aggregate._target_": True}
    declared |= by_user
    circumstances = _circumstances(settings)

    def is_condition(key: str) -> bool:
        rule = declared.get(key)
        if rule is None:
            return key.partition(".")[0] in _GROUPS
        return rule is True or rule in circumstances

    return set(filter(is_condition, values.used(settings)))


def users_parts(settings: Settings) -> list[Choice]:
    """The user's own parts whose code is part of the problem."""
    return [part for part in settings.choices if part.group in _GROUPS and not part.is_built_in]


def declared_by_user(settings: Settings, flags: Sequence[str]) -> dict[str, bool | str]:
    """What the YAML files in --config-dir say about the settings of the user's chosen parts."""
    folder = dict(flag.split("=", 1) for flag in flags).get("--config-dir")
    if folder is None:
        return {}
    return {
        f"{choice.group}.{name}": setting.condition
        for choice in settings.choices
        for part in catalog.declared_in(Path(folder), choice.group).values()
        for name, setting in part.settings.items()
        if part.target == choice.target and setting.condition is not None
    }


def _circumstances(settings: Settings) -> set[str]:
    """Those of `setting.CIRCUMSTANCES` that hold in this run."""
    found = set()
    if "next_token" in (settings.task.name, settings.data.task):
        found.add("next_token")
    privacy = settings.privacy
    if not privacy.traits.changes_nothing and not (privacy.is_built_in and privacy.epsilon):
        found.add("open_epsilon")
    return found
