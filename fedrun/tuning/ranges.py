"""Parse the ranges to search, and convert between a value and its position in a range (0 to 1)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from fedrun.config import values
from fedrun.errors import UsageError

_EDGE = 0.05  # the fraction of a range, at each end, that counts as its edge


@dataclass(frozen=True)
class Range:
    """The interval in which one setting is searched. The fields are stored in tune.json."""

    key: str  # as the user typed it, with any leading +
    low: float
    high: float
    is_log: bool
    is_whole: bool  # whether the values are integers

    def value_at(self, position: float) -> float:
        """Return the value at a position, rounded to three digits, or more in a narrow range."""
        low, high = self._scale(self.low), self._scale(self.high)
        scaled = low + position * (high - low)
        exact = math.exp(scaled) if self.is_log else scaled
        if self.is_whole:
            return round(exact)
        digits = 3 + max(0, round(math.log10(abs(self.high) / (self.high - self.low) or 1)))
        return min(max(float(f"{exact:.{digits}g}"), self.low), self.high)

    def position_of(self, value: float) -> float:
        low, high = self._scale(self.low), self._scale(self.high)
        return (self._scale(value) - low) / (high - low)

    def is_at_edge(self, value: float) -> bool:
        """Return whether the value is near an end of the range that is not the setting's limit."""
        setting = values.all_settings().get(values.key_of(self.key))
        position = self.position_of(value)
        end = self.low if position < 0.5 else self.high
        return min(position, 1 - position) < _EDGE and not (setting and setting.is_limit(end))

    def _scale(self, value: float) -> float:
        return math.log(value) if self.is_log else value


def split_off_ranges(overrides: Sequence[str]) -> tuple[list[Range], list[str]]:
    parsed = [_parse_range(line) for line in overrides]
    others = [line for line, interval in zip(overrides, parsed, strict=True) if interval is None]
    return [interval for interval in parsed if interval], others


def _parse_range(line: str) -> Range | None:
    if "interval(" not in line:
        return None
    try:
        override = OverridesParser.create().parse_override(line)
    except HydraException:
        message = f"{line}: write interval(LOW,HIGH) or tag(log,interval(LOW,HIGH))."
        raise UsageError(message) from None
    if not override.is_interval_sweep():
        return None
    low, high, tags = (getattr(override.value(), name) for name in ("start", "end", "tags"))
    if tags - {"log"}:
        raise UsageError(f"{line}: the only tag is log.")
    is_log = "log" in tags
    if not (0 if is_log else -math.inf) < low < high < math.inf:
        raise UsageError(f"{line}: a range must rise{', from above 0' if is_log else ''}.")
    setting = values.all_settings().get(values.key_of(line))
    is_whole = isinstance(low, int) or (setting is not None and float not in setting.types)
    return Range(line.partition("=")[0], low, high, is_log, is_whole)
