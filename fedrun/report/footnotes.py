"""Collect the warnings that runs have stored, and number them as the footnotes of a table."""

import re
from collections.abc import Iterable

from fedrun.report.groups import Group
from fedrun.runs import corrections

_NUMBER = re.compile(r"(?<![\w'])\d[\d,.]*")  # a number, but not in a name such as c1 or '3'


def warnings_of(group: Group) -> list[str]:
    """Return the distinct warnings. If seeds' warnings differ only in numbers, keep the first."""
    warnings: list[str] = []
    for run in group.runs:
        texts = list(map(corrections.format_fault, run.corrections))
        texts += (run.record.get("origin") or {}).get("warnings", [])
        texts += run.record.get("warnings", [])
        seen = {_NUMBER.sub("", text) for text in warnings}
        warnings += [text for text in texts if _NUMBER.sub("", text) not in seen]
    return list(dict.fromkeys(warnings))


class Footnotes:
    """The numbered warnings of some groups. `lines` go below the table, and rows refer to them."""

    def __init__(self, groups: Iterable[Group]) -> None:
        texts = dict.fromkeys(text for group in groups for text in warnings_of(group))
        self._numbers = {text: number for number, text in enumerate(texts, 1)}
        self.lines = [f"Warning {number}: {text}" for text, number in self._numbers.items()]

    def reference(self, group: Group) -> str:
        """Return a text such as "warnings 1, 3", or "" if the group has no warnings."""
        numbers = sorted(self._numbers[text] for text in warnings_of(group))
        noun = "warning" if len(numbers) == 1 else "warnings"
        return f"{noun} {', '.join(map(str, numbers))}" if numbers else ""
