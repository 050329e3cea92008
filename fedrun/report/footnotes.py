"""Number the warnings that stand below a table."""

from collections.abc import Iterable


class Footnotes:
    """Gives each distinct text a number. `lines` go below the table, and rows refer to them."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._numbers = {text: number for number, text in enumerate(dict.fromkeys(texts), 1)}
        self.lines = [f"Warning {number}: {text}" for text, number in self._numbers.items()]

    def marks(self, texts: Iterable[str]) -> list[str]:
        return [str(number) for number in sorted(self._numbers[text] for text in texts)]

    def reference(self, texts: Iterable[str]) -> str:
        """Return a text such as "warnings 1, 3", or "" if there are no texts."""
        marks = self.marks(texts)
        return f"{'warning' if len(marks) == 1 else 'warnings'} {', '.join(marks)}" if marks else ""
