"""A range of a setting's values, and the place of each within it, from 0 to 1."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from fedrun.config import values
from fedrun.errors import UsageError

_EDGE = 0.05  # of a range


@dataclass(frozen=True)
class Range:
    key: str  # as typed, with any +
    low: float
    high: float
    is_log: bool
    is_whole: bool

    def value(self, place: float) -> float:
        """To three digits, as a paper would give it, or more if the range is narrow."""
        low, high = self._scaled(self.low), self._scaled(self.high)
        exact = low + place * (high - low)
        exact = math.exp(exact) if self.is_log else exact
        if self.is_whole:
            return round(exact)
        digits = 3 + max(0, round(math.log10(abs(self.high) / (self.high - self.low) or 1)))
        return min(max(float(f"{exact:.{digits}g}"), self.low), self.high)

    def place(self, value: float) -> float:
        low, high = self._scaled(self.low), self._scaled(self.high)
        return (self._scaled(value) - low) / (high - low)

    def is_at_edge(self, value: float) -> bool:
        """Of an end that could be moved, as a momentum of 0 cannot."""
        setting, place = values.known().get(values.key_of(self.key)), self.place(value)
        end = self.low if place < 0.5 else self.high
        return min(place, 1 - place) < _EDGE and not (setting and setting.is_limit(end))

    def _scaled(self, value: float) -> float:
        return math.log(value) if self.is_log else value


def split_off_ranges(overrides: Sequence[str]) -> tuple[list[Range], list[str]]:
    """The ranges, and the other overrides."""
    found = [_range(line) for line in overrides]
    others = [line for line, own in zip(overrides, found, strict=True) if own is None]
    return list(filter(None, found)), others


def _range(line: str) -> Range | None:
    if "interval(" not in line:
        return None
    try:
        override = OverridesParser.create().parse_override(line)
    except HydraException:
        raise UsageError(
            f"{line}: write interval(LOW,HIGH) or tag(log,interval(LOW,HIGH))."
        ) from None
    if not override.is_interval_sweep():
        return None
    low, high, tags = (getattr(override.value(), name) for name in ("start", "end", "tags"))
    if tags - {"log"}:
        raise UsageError(f"{line}: the only tag is log.")
    if not (0 if tags else -math.inf) < low < high < math.inf:
        raise UsageError(f"{line}: a range must rise{', from above 0' * bool(tags)}.")
    setting = values.known().get(values.key_of(line))
    is_whole = isinstance(low, int) or bool(setting and float not in setting.types)
    return Range(line.partition("=")[0], low, high, bool(tags), is_whole)
