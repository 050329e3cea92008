"""Print messages, warnings and progress. Text is never read as markup, and a pipe gets no bars."""

import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")
_SECONDS_BETWEEN_LINES = 5.0
_quiet = False
_show_warnings = True
_collected: list[str] | None = None
_printed: set[str] | None = None
_last_header: dict[str, str] | None = None
_relay: Callable[..., None] | None = None


@contextmanager
def quiet(warnings: bool = True) -> Iterator[None]:
    """Print only warnings inside this block, or nothing at all if `warnings` is false."""
    global _quiet, _show_warnings
    before = _quiet, _show_warnings
    _quiet, _show_warnings = True, warnings
    try:
        yield
    finally:
        _quiet, _show_warnings = before


@contextmanager
def relayed(send: Callable[..., None]) -> Iterator[None]:
    """Print nothing in this block, but call `send(kind, *arguments)` with each message."""
    global _relay, _quiet, _show_warnings
    _relay, _quiet, _show_warnings = send, False, True
    try:
        yield
    finally:
        _relay = None


def printable(text: str) -> str:
    """Escape the control characters in a user's text, which could redraw the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def say(text: str = "") -> None:
    if _quiet:
        return
    if _relay:
        return _relay("say", text)
    print(printable(text), flush=True)


def fields(rows: dict[str, str]) -> None:
    for name, text in rows.items():
        say(f"{name:<11}{text}")


def header(rows: dict[str, str]) -> None:
    if _relay:
        return _relay("header", rows)
    last = {} if _last_header is None else _last_header
    fields({title: text for title, text in rows.items() if last.get(title) != text})
    fields({title: "(not in this job)" for title in last if title not in rows})
    last.clear()
    last.update(rows)


@contextmanager
def header_differences() -> Iterator[None]:
    """Make `header` print only the lines that differ from the header before, inside this block."""
    global _last_header
    before, _last_header = _last_header, {}
    try:
        yield
    finally:
        _last_header = before


@contextmanager
def collected_warnings() -> Iterator[list[str]]:
    global _collected
    before, _collected = _collected, []
    try:
        yield _collected
    finally:
        _collected = before


@contextmanager
def each_warning_once() -> Iterator[None]:
    """Print no warning twice inside this block. Every run still collects all of its warnings."""
    global _printed
    before, _printed = _printed, set()
    try:
        yield
    finally:
        _printed = before


def warn(text: str, prefix: str = "warning") -> None:
    """Print to stderr. With the default prefix, a run also stores the text for `fedrun report`."""
    if prefix == "warning" and _collected is not None and text not in _collected:
        _collected.append(text)
    notify(text, prefix)


def notify(text: str, prefix: str = "warning", source: str = "") -> None:
    """Print a warning that does not affect any metric, and so is not stored with the run."""
    if not _show_warnings:
        return
    if _relay:
        return _relay("notify", text, prefix)
    if prefix == "warning" and _printed is not None:
        if text in _printed:
            return
        _printed.add(text)
    print(printable(": ".join(filter(None, [prefix, source, text]))), file=sys.stderr, flush=True)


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
def progress(
    title: str, total: int, start: int = 0, tells_time: bool = True
) -> Iterator[Callable[[float, str], None]]:
    """Yield `show(done, detail)`, which draws a bar on a terminal and otherwise prints lines.

    `done` may include a part of an item. Set `tells_time` to false if the items differ in length.
    """
    began = last_line = time.monotonic()

    def describe(done: float, detail: str) -> str:
        parts = [f"{title} {int(done):,}/{total:,}"]
        if tells_time and start < done < total:
            seconds_each = (time.monotonic() - began) / (done - start)
            parts.append(f"{duration(seconds_each * (total - done))} left")
        return "  ".join(filter(None, [*parts, detail]))

    def print_line(done: float, detail: str) -> None:
        nonlocal last_line
        if time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            say(describe(done, detail))

    if _quiet or _relay or not sys.stdout.isatty():
        yield print_line
        return

    from rich.progress import BarColumn, Progress, TextColumn

    columns = BarColumn(bar_width=12), TextColumn("{task.description}", markup=False)
    to_terminal = sys.stderr.isatty()  # Otherwise errors would leave the file that they go to.
    with Progress(
        *columns, transient=True, refresh_per_second=4, redirect_stderr=to_terminal
    ) as bar:
        task = bar.add_task(title, total=total, completed=start)
        yield lambda done, text: bar.update(task, completed=done, description=describe(done, text))


def track(items: Iterable[T], title: str, total: int) -> Iterator[T]:
    with progress(title, total) as show:
        for done, item in enumerate(items):
            if done % 100 == 0:
                show(done, "")
            yield item
