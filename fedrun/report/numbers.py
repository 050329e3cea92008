"""Format scores as --percent and --digits ask."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from fedrun.errors import UsageError
from fedrun.support.tags import is_cost, lower_is_better, metric_of

MAX_DIGITS = 17


@dataclass(frozen=True)
class NumberFormat:
    digits: int | None = None  # after the decimal point
    percent_tags: Collection[str] = ()

    def factor(self, tag: str) -> int:
        return 100 if tag in self.percent_tags else 1

    def with_unit(self, title: str, tag: str) -> str:
        return f"{title} (%)" if tag in self.percent_tags else title

    def text(self, tag: str, mean: float | None, std: float | None = None) -> str:
        """Format a mean, by default to four significant digits, and its deviation likewise."""
        if mean is None:
            return "-"
        spec, factor = self.spec(tag, mean), self.factor(tag)
        return " ± ".join(f"{x * factor:z{spec}}" for x in (mean, std) if x is not None)

    def spec(self, tag: str, mean: float) -> str:
        if self.digits is not None:
            return f".{self.digits}f"
        if tag in self.percent_tags:
            return ".2f"
        if 1e-3 <= abs(mean) < 1e5:
            return f".{max(0, 3 - math.floor(math.log10(abs(mean))))}f"
        return ".3e" if mean else ".4f"

    def number(self, tag: str, value: float | None) -> float | None:
        """Return a value for CSV, which keeps its full precision unless --digits is given."""
        if value is None:
            return None
        value *= self.factor(tag)
        return value if self.digits is None else round(value, self.digits)


def check_digits(digits: int | None) -> None:
    if digits is not None and not 0 <= digits <= MAX_DIGITS:
        raise UsageError(f"--digits {digits} must be from 0 to {MAX_DIGITS}.")


def is_share(tag: str, scores: Collection[float], directions: dict[str, str]) -> bool:
    """Return whether a metric is a share, as accuracy is and a loss is not."""
    can_be_share = metric_of(tag) == "ece" or not (lower_is_better(tag, directions) or is_cost(tag))
    return can_be_share and all(0 <= score <= 1 for score in scores)
