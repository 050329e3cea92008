"""Dates and times, as days since 1970."""

from collections.abc import Iterable
from datetime import UTC, datetime

ISO = "ISO 8601"
_DAYS = "%Y/%m/%d|%d.%m.%Y|%d/%m/%Y|%m/%d/%Y|%d-%m-%Y|%m-%d-%Y|%d-%b-%Y|%d %b %Y|%b %d, %Y"
_DAYS += "|%d %B %Y|%B %d, %Y"
_TIMES = ["", " %H:%M", " %H:%M:%S"]
FORMATS = [ISO, *(day + time for day in _DAYS.split("|") for time in _TIMES)]


def days(text: str, form: str) -> float | None:
    """None if the text is no date in this format. A time without a zone counts as UTC."""
    try:
        moment = datetime.fromisoformat(text) if form == ISO else datetime.strptime(text, form)
    except ValueError:
        return None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() / 86_400


def formats_of(values: list[str], candidates: Iterable[str] = FORMATS) -> list[str]:
    """Those that all the values are in."""
    return [form for form in candidates if all(days(own, form) is not None for own in values)]


def are_ambiguous(values: list[str], forms: list[str]) -> bool:
    """Whether the formats give different days, as when day and month could be swapped."""
    return len({tuple(days(value, form) for value in values) for form in forms}) > 1
