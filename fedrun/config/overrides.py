"""Overrides, which are KEY=VALUE in Hydra's grammar: reading, writing and applying them."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from fedrun.config import values
from fedrun.config.schema import Settings
from fedrun.config.setting import format_value
from fedrun.errors import UsageError, did_you_mean
from fedrun.support import console

_PARSER = OverridesParser.create()


@lru_cache(maxsize=1024)
def parse_override(line: str) -> Override:
    return _PARSER.parse_overrides([line])[0]


def quote_if_needed(override: str) -> str:
    """Quote a value that Hydra's grammar rejects, such as a path that holds `=` or brackets."""
    key, equals, value = override.partition("=")
    if not equals and not key.startswith("~"):
        hint = did_you_mean(key, ["export", "inspect", "predict", "resume", "report", "tune"])
        raise UsageError(f"'{key}' is neither KEY=VALUE nor a command.{hint}")
    try:
        parse_override(override)
    except HydraException:
        setting = values.all_settings().get(values.key_of(key))
        if setting and list in setting.types and re.fullmatch(r"\[.+\]", value):
            items = [item.strip() for item in value[1:-1].split(",")]
            return f"{key}={format_override_value(items)}"
        return quote(key, value)
    return override


def format_override_value(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(format_override_value, value))}]"
    is_word = re.fullmatch(r"(?ai)(?!(null|true|false|inf|nan)$)[a-z_][\w.-]*", str(value))
    if is_word or not isinstance(value, str):
        return format_value(value)
    return QuotedString(value.replace("${", r"\${"), Quote.single).with_quotes()


def format_for_shell(key: str, value: Any) -> str:
    """Write an override without Hydra's quotes where it needs none, since a shell adds its own."""
    if isinstance(value, str) and not set(value) & set("$\\"):
        override = parse_override(quote_if_needed(f"{key}={value}"))
        if not override.is_sweep_override() and override.value() == value:
            return f"{key}={value}"
    return f"{key}={format_override_value(value)}"


def apply_overrides(plain: dict[str, Any], overrides: Sequence[str]) -> Settings:
    for line in overrides:
        try:
            override = parse_override(quote_if_needed(line))
        except HydraException:  # Any value parses once it is quoted, so the key is at fault.
            raise values.unknown_key(values.key_of(line)) from None
        if override.is_sweep_override():
            raise UsageError(f"{line}: a resumed run takes one value for a setting.")
        key = override.key_or_group
        group, _, name = (f"{key}.name" if key in values.GROUPS else key).rpartition(".")
        node = plain.get(group) if group else plain
        if not isinstance(node, dict):
            raise values.unknown_key(key)
        node[name] = override.value()
    return values.parse(plain)


def warn_if_read_as_number(line: str) -> None:
    """Warn where a text changes because Hydra reads it as a number, as 1.10 becomes 1.1."""
    key = values.key_of(line)
    setting = values.all_settings().get(key)
    if setting is None or str not in setting.types:
        return
    texts = line.partition("=")[2]
    if not re.fullmatch(r"[-+.\w]+(,[-+.\w]+)*", texts, re.ASCII):  # Anything else stays text.
        return
    for typed in texts.split(","):
        read = parse_override(f"{key}={typed}").value()
        if type(read) in (int, float) and str(read) != typed:
            advice = f"For the text, type \"{key}='{typed}'\"."
            console.warn(f"{key}={typed} is read as {read}. {advice}")


def quote(key: str, value: str) -> str:
    return f"{key}={QuotedString(value, Quote.single).with_quotes()}"
