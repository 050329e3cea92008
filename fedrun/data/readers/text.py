"""Text as a sparse bag of words: feature j is word j's share of all the example's tokens."""

import re
import sys
import unicodedata
from dataclasses import replace
from typing import Any

from fedrun.config.schema import Data
from fedrun.data import labels
from fedrun.data.examples import Encoder, Examples, Source
from fedrun.data.sheets.labelled import Labelled, read_labelled
from fedrun.data.sheets.sheet import Sheet, matches
from fedrun.data.sheets.targets import listed
from fedrun.errors import UsageError
from fedrun.support import console

_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]{6}"


def text(config: Data) -> Source:
    if re.search(r"(?i)\.xml(\.\w+)?$", config.path or ""):
        config = config.having(
            text=config.text or ["Body", "Title"],
            label=config.label or "Tags",
            client=config.client or "OwnerUserId",
        )
    source, found = read_labelled(config, _word_counts)

    def top_words(train: Examples) -> tuple[Encoder, dict[str, Any]]:
        kept = labels.most_frequent(train.x, config.max_words)
        if not len(kept):
            raise UsageError(f"{config.path}: the training rows hold no words. Check data.text.")

        def encode(rows: Examples) -> Examples:
            return replace(rows, x=labels.shares(rows.x[:, kept], rows.x.sum(axis=1)))

        vocabulary = [found["words"][column] for column in kept]
        return encode, {
            "vocabulary": vocabulary,
            "token_pattern": found["token_pattern"],
            "text_columns": found["text_columns"],
            "lower_case": True,
        }

    return replace(source, fits=[*source.fits, top_words])


def texts_of(sheet: Sheet, names: list[str]) -> list[str]:
    """Each row's text. A column of lists holds text that is split already."""
    columns = []
    for name in names:
        text = sheet.text(name)
        is_split = matches(text, r'^(\[(".*")?\])?$').all()
        columns.append([" ".join(listed(own)) if is_split else own for own in text.to_pylist()])
    return [" ".join(row) for row in zip(*columns, strict=True)]


def words_of(texts: list[str], pattern: str) -> list[list[str]]:
    find = re.compile(pattern).findall
    # Interned, so that a word which occurs a million times is held once.
    shown = console.track(texts, "splitting text", len(texts))
    return [[*map(sys.intern, find(own.lower()))] for own in shown]


def _word_pattern(texts: list[str]) -> str:
    """Python's word characters lack the combining marks that Indic scripts write vowels with."""
    letters = set().union(*(own.lower() for own in texts if not own.isascii()))
    marks = "".join(sorted(own for own in letters if unicodedata.category(own) in ("Mn", "Mc")))
    cuts_words = marks and any(re.search(rf"\w[{marks}]+\w", own.lower()) for own in texts)
    return rf"\w[\w{marks}]*" if cuts_words else r"\w+"


def _word_counts(rows: Labelled) -> dict[str, Any]:
    sheet, findings = rows.sheet, rows.findings
    names = sheet.find_all(rows.config.text or "text", "data.text")
    for name in set(names) & set(rows.special):
        findings.problem(f"'{name}' is the label or the client. Take it out of data.text.")
    found = rows.encoded()
    if any(matches(sheet.text(name), _UNSPACED).mean() > 0.1 for name in names):
        findings.warn(
            f"{sheet.title} is in a script without spaces, so a whole phrase counts as one word. "
            "Put spaces between the words first."
        )
    texts = texts_of(sheet, names)
    pattern = _word_pattern(texts)
    tokens = words_of(texts, pattern)
    if empty := tokens.count([]):
        findings.warn(f"{sheet.title}: {empty:,} rows have no words; they are kept.")
    words, counts = labels.count_all(tokens)
    return found | {"x": counts, "words": words, "token_pattern": pattern, "text_columns": names}
