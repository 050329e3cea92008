"""A stored run that lacks a setting keeps the behaviour from before that setting existed."""

from typing import Any

_UNSCALED = {"scale": "none"}

# By group and then by part, where "" stands for every part. Other settings take their defaults.
_FORMER_VALUES: dict[str, dict[str, dict[str, Any]]] = {
    "compress": {"qsgd": {"bucket": None, "norm": "l2"}},
    "data": {
        "": {"protect": False, "scale_targets": False},
        "arrays": _UNSCALED,
        "leaf": _UNSCALED,
        "libsvm": _UNSCALED,
    },
    "model": {"custom": {"ends_in": "logits"}},
    "privacy": {"gaussian": {"accountant": "rdp"}},
}


def with_former_values(stored: dict[str, Any]) -> dict[str, Any]:
    """Complete a run's nested settings."""
    completed = dict(stored)
    for group, by_part in _FORMER_VALUES.items():
        if isinstance(given := stored.get(group), dict):
            completed[group] = by_part.get("", {}) | by_part.get(given.get("name", ""), {}) | given
    return completed


def former_values(flat: dict[str, Any]) -> dict[str, Any]:
    """The former values that apply to the parts which `flat` chooses. Both use dotted keys."""
    return {
        f"{group}.{name}": value
        for group, by_part in _FORMER_VALUES.items()
        for part in ("", flat.get(f"{group}.name", ""))
        for name, value in by_part.get(part, {}).items()
    }


def without_former_values(flat: dict[str, Any]) -> dict[str, Any]:
    """Drop each setting that has its former value, since an older run did not store it."""
    former = former_values(flat)
    return {key: value for key, value in flat.items() if former.get(key, ...) != value}
