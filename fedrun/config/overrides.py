"""KEY=VALUE in Hydra's grammar: writing it, and applying it to stored settings."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from fedrun.config import values
from fedrun.config.schema import Settings
from fedrun.config.setting import spelled
from fedrun.errors import UsageError, nearest
from fedrun.support import console

_PARSER = OverridesParser.create()


@lru_cache(maxsize=1024)
def parse_override(line: str) -> Override:
    return _PARSER.parse_overrides([line])[0]


def as_text(override: str) -> str:
    """Quote a value that Hydra's grammar rejects, such as a path that holds `=` or brackets."""
    key, equals, value = override.partition("=")
    if not equals and not key.startswith("~"):
        hint = nearest(key, ["export", "inspect", "predict", "resume", "report", "tune"])
        raise UsageError(f"'{key}' is neither KEY=VALUE nor a command.{hint}")
    try:
        parse_override(override)
    except HydraException:
        setting = values.known().get(values.key_of(key))
        if setting and list in setting.types and re.fullmatch(r"\[.+\]", value):
            return f"{key}={as_value([item.strip() for item in value[1:-1].split(',')])}"
        return quoted(key, value)
    return override


def as_value(value: Any) -> str:
    """In the form that Hydra reads back as the same value."""
    if isinstance(value, list):
        return f"[{','.join(map(as_value, value))}]"
    is_word = re.fullmatch(r"(?ai)(?!(null|true|false|inf|nan)$)[a-z_][\w.-]*", str(value))
    if is_word or not isinstance(value, str):
        return spelled(value)
    return QuotedString(value.replace("${", r"\${"), Quote.single).with_quotes()


def amended(plain: dict[str, Any], overrides: Sequence[str]) -> Settings:
    """Stored settings with some of them overridden. No recipe is applied again."""
    for line in overrides:
        try:
            override = parse_override(as_text(line))
        except HydraException:  # as_text has quoted the value, so the key is at fault
            raise values.unknown_key(values.key_of(line)) from None
        if override.is_sweep_override():
            raise UsageError(f"{line}: a run that goes on takes one value for a setting.")
        key = override.key_or_group
        *groups, leaf = [key, "name"] if key in values.GROUPS else key.split(".")
        if len(groups) > 1 or (groups and not isinstance(plain.get(groups[0]), dict)):
            raise values.unknown_key(key)
        (plain[groups[0]] if groups else plain)[leaf] = override.value()
    return values.parse(plain)


def warn_if_respelled(line: str) -> None:
    """Hydra reads 1.10 and 2026_01_05 as numbers, which a setting that takes text spells anew."""
    key = values.key_of(line)
    setting = values.known().get(key)
    if setting is None or str not in setting.types:
        return
    texts = line.partition("=")[2]
    if not re.fullmatch(r"[-+.\w]+(,[-+.\w]+)*", texts, re.ASCII):  # Anything else stays text.
        return
    for typed in texts.split(","):
        read = parse_override(f"{key}={typed}").value()
        if type(read) in (int, float) and str(read) != typed:
            console.warn(
                f"{key}={typed} is read as {read}. For the text, type \"{key}='{typed}'\"."
            )


def quoted(key: str, value: str) -> str:
    return f"{key}={QuotedString(value, Quote.single).with_quotes()}"
