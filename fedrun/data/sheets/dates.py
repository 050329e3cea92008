"""Parses dates and times into days since 1970."""

from collections.abc import Iterable
from datetime import UTC, datetime

ISO = "ISO 8601"
DAYS = ["%Y/%m/%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y"]
DAYS += ["%d-%b-%Y", "%d %b %Y", "%b %d, %Y", "%d %B %Y", "%B %d, %Y"]
FORMATS = [ISO, *(day + time for day in DAYS for time in ("", " %H:%M", " %H:%M:%S"))]


def days(text: str, form: str) -> float | None:
    """Return the days since 1970, or None if the format does not fit. The default zone is UTC."""
    if text.isdecimal() and form.replace("%", "").isalpha():  # A number loses its leading zero.
        text = text.zfill(len(datetime(2000, 12, 12).strftime(form)))
    try:
        moment = datetime.fromisoformat(text) if form == ISO else datetime.strptime(text, form)
    except ValueError:
        return None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() / 86_400


def matching_formats(values: list[str], candidates: Iterable[str] = FORMATS) -> list[str]:
    return [form for form in candidates if all(days(text, form) is not None for text in values)]


def describe_ambiguity(values: list[str], forms: list[str]) -> str | None:
    """Return a message if the formats give different dates, as when day and month can swap."""
    if len({tuple(days(value, form) for value in values) for form in forms}) <= 1:
        return None
    choices = f"which may be {forms[0]} or {forms[1]}"
    return f"holds dates such as '{values[-1]}', {choices}. Say which with data.date_format"
