"""The settings as they are being adapted, and what was changed in them."""

from typing import Any

from fedrun.config import values
from fedrun.config.schema import Settings


class Choices:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._given = values.flat(settings)
        self._chosen: dict[str, Any] = {}
        self.reasons: dict[str, str] = {}  # by key, for the changes that are worth a mention

    @property
    def record(self) -> dict[str, Any]:
        """For run.json: the keys that were open, the values before, and why they changed."""
        return {
            "adaptable": self._given["adaptable"] or [],
            "asked": {key: self._given[key] for key in self._chosen},
            "adapted": self.reasons,
        }

    def is_open(self, key: str) -> bool:
        return key in (self.settings.adaptable or ())

    def adapt(self, key: str, value: Any, reason: str) -> None:
        """Change a setting, unless the user has set it."""
        if self.is_open(key):
            self.choose(key, value, reason)

    def choose(self, key: str, value: Any, reason: str | None = None) -> None:
        """There is no reason to give where `auto` only takes its usual value."""
        if value != self._chosen.get(key, self._given[key]):
            self._chosen[key] = value
            self.settings = values.changed(self.settings, {key: value})
            if reason:
                self.reasons[key] = reason

    def applied_to(self, settings: Settings) -> Settings:
        """With nothing left open, so that workers and a resumed run take the same values."""
        return values.changed(settings, self._chosen | {"adaptable": None})
