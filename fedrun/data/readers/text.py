"""A table with text, and its labels unless the next token is to be predicted."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from fedrun.config.schema import Data
from fedrun.data.examples import Source
from fedrun.data.prepare import words
from fedrun.data.sheets.labelled import Labelled, read_labelled
from fedrun.data.sheets.sheet import Sheet, matches
from fedrun.data.sheets.targets import listed
from fedrun.errors import UsageError

_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]{6}"


def text(config: Data) -> Source:
    if re.search(r"(?i)\.xml(\.\w+)?$", config.path or ""):
        config = config.having(
            text=config.text or ["Body", "Title"],
            label=config.label or "Tags",
            client=config.client or "OwnerUserId",
        )
    is_bag = config.tokenizer == "bag"  # whose counts are worth caching
    source, found = read_labelled(config, _word_counts if is_bag else _texts)
    return replace(
        source,
        texts=found.get("texts"),
        fits=[*source.fits, words.top_words(found, config)] if is_bag else source.fits,
        preparation=source.preparation | {"text_columns": found["text_columns"]},
    )


def texts_of(sheet: Sheet, names: list[str]) -> list[str]:
    """Each row's text. A column of lists holds text that is split already."""
    columns = []
    for name in names:
        text = sheet.text(name)
        is_split = matches(text, r'^(\[(".*")?\])?$').all()
        columns.append([" ".join(listed(own)) if is_split else own for own in text.to_pylist()])
    return [" ".join(row) for row in zip(*columns, strict=True)]


def _texts(rows: Labelled) -> dict[str, Any]:
    sheet, findings = rows.sheet, rows.findings
    names = sheet.find_all(rows.config.text or "text", "data.text")
    for name in set(names) & set(rows.special):
        findings.problem(f"'{name}' is the label or the client. Take it out of data.text.")
    found = rows.encoded()
    is_by_word = rows.config.tokenizer in ("bag", "words") and not rows.config.verbatim
    if is_by_word and any(matches(sheet.text(name), _UNSPACED).mean() > 0.1 for name in names):
        raise UsageError(
            f"{sheet.title} is in a script without spaces, so a whole phrase would count as one "
            "word. Read it by characters or, if there are spaces between its words already, set "
            "data.verbatim=true.",
            {"model": "lstm", "data.tokenizer": "chars"},
        )
    numbers = np.arange(len(sheet))[:, None]
    return found | {"x": numbers, "texts": texts_of(sheet, names), "text_columns": names}


def _word_counts(rows: Labelled) -> dict[str, Any]:
    found = _texts(rows)
    found |= words.word_counts(found.pop("texts"))
    if empty := np.count_nonzero(np.diff(found["x"].indptr) == 0):
        rows.findings.warn(f"{rows.sheet.title}: {empty:,} rows have no words; they are kept.")
    return found
