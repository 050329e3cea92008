"""Collects the problems and warnings about a data file, so that the user sees them all at once."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fedrun.errors import UsageError

_MAX_LISTED = 20


class Findings:
    """The problems and warnings found so far. A problem stops the run, and a warning does not."""

    def __init__(self) -> None:
        self.problems: list[UsageError] = []
        self._warnings: dict[str, None] = {}  # an ordered set

    @property
    def warnings(self) -> list[str]:
        return _truncate(list(self._warnings), "warnings; fedrun inspect shows every column")

    def warn(self, text: str) -> None:
        self._warnings[text] = None

    def problem(self, text: str, **remedy: Any) -> None:
        """Record a problem. `remedy` gives the values of `data.*` settings that would solve it."""
        self.problems.append(UsageError(text, {f"data.{k}": v for k, v in remedy.items()}))

    @contextmanager
    def collect_errors(self) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            self.problems.append(error)

    def raise_if_problems(self) -> None:
        if not self.problems:
            return
        remedy: dict[str, Any] = {}
        for problem in self.problems:
            for key, value in problem.remedy.items():
                if isinstance(value, list):
                    value = list(dict.fromkeys([*remedy.get(key, []), *value]))
                remedy[key] = value
        texts = list(dict.fromkeys(map(str, self.problems)))
        if len(texts) > 1:
            texts = [f"The data has {len(texts):,} problems:", *_truncate(texts, "problems")]
        message = "\n  - ".join(texts)
        if "data.label" in remedy:
            message += f"\nThe label is guessed to be '{remedy['data.label']}'. Check that."
        if not all(problem.remedy for problem in self.problems):
            raise UsageError(message)
        if "data.exclude" in remedy:
            names = ", ".join(f"'{name}'" for name in remedy["data.exclude"])
            message += f"\nThe command below leaves out {names}, so the model will not see that."
        raise UsageError(message, remedy)


def _truncate(texts: list[str], noun: str) -> list[str]:
    excess = len(texts) - _MAX_LISTED
    return [*texts[:_MAX_LISTED], f"And {excess:,} more {noun}."] if excess > 1 else texts
