"""What the terminal shows. Text is never read as markup, and piped output is plain lines."""

import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")
_SECONDS_BETWEEN_LINES = 5.0
_quiet, _warnings = False, True
_collected: list[str] | None = None


@contextmanager
def quiet(warnings: bool = True) -> Iterator[None]:
    """Show nothing but warnings, or nothing at all."""
    global _quiet, _warnings
    before, (_quiet, _warnings) = (_quiet, _warnings), (True, warnings)
    try:
        yield
    finally:
        _quiet, _warnings = before


def printable(text: str) -> str:
    """Control characters in users' text could redraw the terminal, so they are spelled out."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def say(text: str = "") -> None:
    if not _quiet:
        print(printable(text), flush=True)


def fields(rows: dict[str, str]) -> None:
    for name, text in rows.items():
        say(f"{name:<11}{text}")


@contextmanager
def collected_warnings() -> Iterator[list[str]]:
    """Yields a list that receives each warning, whether it is shown or not."""
    global _collected
    before, _collected = _collected, []
    try:
        yield _collected
    finally:
        _collected = before


def warn(text: str, prefix: str = "warning") -> None:
    """A run stores the warnings that it gives, and `fedrun report` repeats them."""
    if prefix == "warning" and _collected is not None and text not in _collected:
        _collected.append(text)
    notify(text, prefix)


def notify(text: str, prefix: str = "warning") -> None:
    """A warning that is not stored, since it has no bearing on a score."""
    if _warnings:
        print(printable(f"{prefix}: {text}"), file=sys.stderr, flush=True)


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.2g} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


@contextmanager
def progress(title: str, total: int, start: int = 0) -> Iterator[Callable[[int, str], None]]:
    """Yields `show(done, detail)`: a live bar on a terminal, else a line every few seconds."""
    began = last_line = time.monotonic()

    def describe(done: int, detail: str) -> str:
        pace = (time.monotonic() - began) / max(done - start, 1)
        left = f"{duration(pace * (total - done))} left" if start < done < total else ""
        return "  ".join(filter(None, [f"{title} {done:,}/{total:,}", detail, left]))

    def print_line(done: int, detail: str) -> None:
        nonlocal last_line
        if time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            say(describe(done, detail))

    if _quiet or not sys.stdout.isatty():
        yield print_line
        return

    from rich.progress import BarColumn, Progress, TextColumn

    columns = BarColumn(bar_width=12), TextColumn("{task.description}", markup=False)
    with Progress(*columns, transient=True, refresh_per_second=4) as bar:
        task = bar.add_task(title, total=total, completed=start)
        yield lambda done, text: bar.update(task, completed=done, description=describe(done, text))


def track(items: Iterable[T], title: str, total: int) -> Iterator[T]:
    with progress(title, total) as show:
        for done, item in enumerate(items):
            if done % 100 == 0:
                show(done, "")
            yield item
