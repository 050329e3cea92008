"""The settings as they are being adapted, and what was changed in them."""

from typing import Any

from fedrun.config import values
from fedrun.config.schema import Settings


class Choices:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.changes: dict[str, dict[str, Any]] = {}  # by key: "from", "to" and the "reason"
        self.chosen: dict[str, Any] = {"adaptable": None}  # all that has been settled

    def is_open(self, key: str) -> bool:
        return key in (self.settings.adaptable or ())

    def adapt(self, key: str, value: Any, reason: str) -> None:
        """Change a setting, unless the user has set it."""
        if self.is_open(key):
            self.choose(key, value, reason)

    def choose(self, key: str, value: Any, reason: str | None = None) -> None:
        """Without a reason, `auto` only takes its usual value, which is not worth a mention."""
        before = values.flat(self.settings)[key]
        if value != before:
            self.settings = values.changed(self.settings, {key: value})
            self.chosen[key] = value
            if reason:
                first = self.changes.get(key, {}).get("from", before)
                self.changes[key] = {"from": first, "to": value, "reason": reason}

    def settled(self) -> Settings:
        """With nothing left open, so that workers and a resumed run take the same values."""
        return values.changed(self.settings, self.chosen)
