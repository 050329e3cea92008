"""The declaration of one setting, and the check of a value against it."""

import dataclasses
import math
from dataclasses import Field, dataclass
from types import NoneType, UnionType
from typing import Any, Literal, Self, Union, get_args, get_origin

from fedrun.errors import UsageError

_TYPE_NAMES = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    list: "a list",
    dict: "a mapping",
    NoneType: "null",
}
# A value of `Setting.condition`: the setting changes ε in a private run that is not given its ε.
OPEN_EPSILON = "open_epsilon"


@dataclass(frozen=True)
class Setting:
    default: Any = dataclasses.field(hash=False)  # It may be a list.
    doc: str = ""
    types: tuple[type, ...] = ()
    choices: tuple[str, ...] = ()
    above: float | None = None
    at_least: float | None = None
    below: float | None = None
    at_most: float | None = None
    only: str = ""  # With "optimizer=adam,yogi", it is used only if that key has such a value.
    free: bool = False  # whether it may change when a run resumes
    # Whether it defines the problem; see `conditions`. A task's name or OPEN_EPSILON means that it
    # does so only in such runs. By default its group decides.
    condition: bool | str | None = None
    # Whether any run may hold it, whichever part is chosen. A user's code then gets it only
    # through an argument of its name, never in **kwargs, and may rely on its default.
    group_wide: bool = False
    # Whether fedrun applies it to any part of the group. If a user's code has an argument of its
    # name, that code gets it instead.
    for_any_part: bool = False
    is_path: bool = False  # It is made absolute, so that a run resumes from any folder.
    implies_task: str = ""  # what data.task=auto means once this setting has a value

    @classmethod
    def from_field(cls, field: Field) -> Self:
        """Declare a dataclass field. Its annotation gives the types, and its metadata the rules."""
        is_union = get_origin(field.type) in (Union, UnionType)
        kinds: tuple[Any, ...] = get_args(field.type) if is_union else (field.type,)
        literals = [kind for kind in kinds if get_origin(kind) is Literal]
        types = tuple(get_origin(kind) or kind for kind in kinds if kind not in literals)
        choices = tuple(word for literal in literals for word in get_args(literal))
        return cls(field.default, types=types, choices=choices, **field.metadata)

    def check(self, key: str, value: Any) -> Any:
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
        raise UsageError(f"{key}={format_value(value)} must be {self.allowed}.")

    @property
    def allowed(self) -> str:
        *others, last = [*map(self._describe, self.types), *self.choices]
        return f"{', '.join(others)} or {last}" if others else last

    def is_limit(self, value: float) -> bool:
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

    def _describe(self, kind: type) -> str:
        bounds = {
            "above {:,}": self.above,
            "{:,} or more": self.at_least,
            "below {:,}": self.below,
            "up to {:,}": self.at_most,
        }
        limits = [text.format(bound) for text, bound in bounds.items() if bound is not None]
        if limits and kind in (int, float):
            return f"{_TYPE_NAMES[kind]} ({', '.join(limits)})"
        return _TYPE_NAMES[kind]


def format_value(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(format_value, value))}]"
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return str(value)
