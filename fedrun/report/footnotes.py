"""What runs have warned of. A row refers to its warnings by number, and they follow the table."""

import re
from collections.abc import Iterable

from fedrun.report.groups import Group, Run
from fedrun.runs import corrections

_NUMBER = re.compile(r"(?<![\w'])\d[\d,.]*")  # not in a name, such as c1 or '3'


def warnings_of(group: Group) -> list[str]:
    """Each once. Where the seeds' warnings differ only in their counts, the first seed's stands."""
    found: list[str] = []
    for run in group.runs:
        seen = {_NUMBER.sub("", text) for text in found}
        found += [text for text in _of_run(run) if _NUMBER.sub("", text) not in seen]
    return list(dict.fromkeys(found))


class Footnotes:
    def __init__(self, groups: Iterable[Group]) -> None:
        texts = dict.fromkeys(text for group in groups for text in warnings_of(group))
        self._numbers = {text: number for number, text in enumerate(texts, 1)}

    @property
    def lines(self) -> list[str]:
        return [f"Warning {number}: {text}" for text, number in self._numbers.items()]

    def reference(self, group: Group) -> str:
        """Such as "warnings 1, 3", or nothing."""
        numbers = sorted(self._numbers[text] for text in warnings_of(group))
        noun = "warning" if len(numbers) == 1 else "warnings"
        return f"{noun} {', '.join(map(str, numbers))}" if numbers else ""


def _of_run(run: Run) -> list[str]:
    origin = run.record.get("origin") or {}
    return [
        *map(corrections.sentence, run.corrections),
        *origin.get("warnings", []),
        *run.record.get("warnings", []),
    ]
