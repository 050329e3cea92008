"""What is wrong or doubtful in a file, gathered so that the user hears all of it at once."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fedrun.errors import UsageError

_MOST_LISTED = 20


class Findings:
    def __init__(self) -> None:
        self._problems: list[UsageError] = []
        self._warnings: dict[str, None] = {}

    @property
    def warnings(self) -> list[str]:
        return _shortened(list(self._warnings), "warnings; fedrun inspect shows every column")

    @property
    def has_problems(self) -> bool:
        return bool(self._problems)

    def warn(self, text: str) -> None:
        self._warnings[text] = None

    def problem(self, text: str, **remedy: Any) -> None:
        """`remedy` are data settings. Lists for one setting add up."""
        self._problems.append(UsageError(text, {f"data.{k}": v for k, v in remedy.items()}))

    @contextmanager
    def gathering(self) -> Iterator[None]:
        """A refusal ends the block, and is kept for later."""
        try:
            yield
        except UsageError as error:
            self._problems.append(error)

    def refuse_if_any(self) -> None:
        if not self._problems:
            return
        remedy: dict[str, Any] = {}
        for problem in self._problems:
            for key, value in problem.remedy.items():
                is_list = isinstance(value, list)
                remedy[key] = remedy.get(key, {}) | dict.fromkeys(value) if is_list else value
        remedy = {key: list(own) if isinstance(own, dict) else own for key, own in remedy.items()}
        texts = list(dict.fromkeys(map(str, self._problems)))
        if len(texts) > 1:
            texts = [f"The data has {len(texts):,} problems:", *_shortened(texts, "problems")]
        is_mended = all(problem.remedy for problem in self._problems)
        raise UsageError("\n  - ".join(texts), remedy if is_mended else None)


def _shortened(texts: list[str], noun: str) -> list[str]:
    left = len(texts) - _MOST_LISTED
    return [*texts[:_MOST_LISTED], f"And {left:,} more {noun}."] if left > 1 else texts
