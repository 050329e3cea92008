"""One setting: its default, its meaning and the values that it takes."""

import math
from dataclasses import dataclass
from types import NoneType
from typing import Any

from fedrun.errors import UsageError

TYPE_NAMES = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    list: "a list",
    NoneType: "null",
}
# Some settings are conditions only where the task is to predict the next token, since they change
# what a token is; or only in a private run that is not given its ε, since they change that.
CIRCUMSTANCES = ("next_token", "open_epsilon")


@dataclass(frozen=True)
class Setting:
    default: Any
    doc: str = ""
    types: tuple[type, ...] = ()
    choices: tuple[str, ...] = ()
    above: float | None = None
    at_least: float | None = None
    below: float | None = None
    at_most: float | None = None
    only: str = ""  # such as "optimizer=adam,yogi": the neighbouring key's values that use it
    free: bool = False  # whether it may change when a run resumes
    # Whether it is part of the problem, or in which circumstance. By default its group decides.
    condition: bool | str | None = None

    def checked(self, key: str, value: Any) -> Any:
        """The value in this setting's own type."""
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        if value in self.choices:
            return value
        for kind in self.types:
            if kind in (int, float):
                if is_number and self._is_in_range(value) and kind(value) == value:
                    return kind(value)
            elif kind is str and is_number:  # a column or folder called 2024
                return str(value)
            elif kind is list and isinstance(value, list):
                return [str(item) for item in value] if str in self.types else value
            elif type(value) is kind:
                return value
        raise UsageError(f"{key}={spelled(value)} must be {self.allowed}.")

    @property
    def allowed(self) -> str:
        """The values that it takes, in words."""
        *others, last = [*map(self._described, self.types), *self.choices]
        return f"{', '.join(others)} or {last}" if others else last

    def is_limit(self, value: float) -> bool:
        """Whether the setting takes no number beyond this one, on one side."""
        is_first_whole = float not in self.types and value - 1 == self.above
        return is_first_whole or value in (self.at_least, self.at_most)

    def _is_in_range(self, value: float) -> bool:
        return (
            math.isfinite(value)
            and (self.above is None or value > self.above)
            and (self.at_least is None or value >= self.at_least)
            and (self.below is None or value < self.below)
            and (self.at_most is None or value <= self.at_most)
        )

    def _described(self, kind: type) -> str:
        bounds = {
            "above {:,}": self.above,
            "{:,} or more": self.at_least,
            "below {:,}": self.below,
            "up to {:,}": self.at_most,
        }
        limits = ", ".join(text.format(at) for text, at in bounds.items() if at is not None)
        is_limited = limits and kind in (int, float)
        return f"{TYPE_NAMES[kind]} ({limits})" if is_limited else TYPE_NAMES[kind]


def spelled(value: Any) -> str:
    """A value as it is typed on the command line."""
    if isinstance(value, list):
        return f"[{','.join(map(spelled, value))}]"
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return str(value)
