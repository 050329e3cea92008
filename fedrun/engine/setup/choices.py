"""Track the settings that fedrun adapts to the data and the model, and the reasons why."""

from typing import Any

from fedrun.config import values
from fedrun.config.schema import Settings


class Choices:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._initial = values.flat(settings)
        self._chosen: dict[str, Any] = {}
        self.reasons: dict[str, str] = {}  # by key, for the changes that are worth a mention

    @property
    def record(self) -> dict[str, Any]:
        return {
            "adaptable": self._initial["adaptable"] or [],
            "asked": {key: self._initial[key] for key in self._chosen},
            "adapted": self.reasons,
        }

    def is_open(self, key: str) -> bool:
        return key in (self.settings.adaptable or ())

    def adapt(self, key: str, value: Any, reason: str) -> None:
        if self.is_open(key):
            self.choose(key, value, reason)

    def choose(self, key: str, value: Any, reason: str | None = None) -> None:
        """Change a setting. Omit `reason` when resolving `auto` to its usual value."""
        if value != self._chosen.get(key, self._initial[key]):
            self._chosen[key] = value
            self.settings = values.with_changes(self.settings, {key: value})
            if reason:
                self.reasons[key] = reason

    def final_settings(self, settings: Settings) -> Settings:
        """Apply all choices and mark them final, so that workers and resumed runs keep them."""
        return values.with_changes(settings, self._chosen | {"adaptable": None})
