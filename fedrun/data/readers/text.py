"""Text as a sparse bag of words: feature j is word j's share of all the example's tokens."""

import re
import sys
from dataclasses import replace
from functools import partial
from typing import Any

from fedrun.config.schema import Data
from fedrun.data import labels
from fedrun.data.examples import Encoder, Examples, Source
from fedrun.data.sheets.columns import names_in, read_labelled, text_of
from fedrun.data.sheets.sheet import Sheet
from fedrun.errors import UsageError
from fedrun.support import console

_TOKEN = re.compile(r"\w+")


def text(config: Data) -> Source:
    if (config.path or "").lower().endswith(".xml"):
        config = config.having(
            text=config.text or ["Body", "Title"],
            label=config.label or "Tags",
            client=config.client or "OwnerUserId",
        )
    source, found = read_labelled(config, partial(_word_counts, config))

    def top_words(train: Examples) -> tuple[Encoder, dict[str, Any]]:
        kept = labels.most_frequent(train.x, config.max_words)
        if not len(kept):
            raise UsageError(f"{config.path}: the training rows hold no words. Check data.text.")

        def encode(rows: Examples) -> Examples:
            return replace(rows, x=labels.shares(rows.x[:, kept], rows.x.sum(axis=1)))

        vocabulary = [found["words"][column] for column in kept]
        return encode, {
            "vocabulary": vocabulary,
            "token_pattern": _TOKEN.pattern,
            "lower_case": True,
        }

    return replace(source, fits=[*source.fits, top_words])


def _word_counts(
    config: Data, sheet: Sheet, special: list[str], warnings: list[str]
) -> dict[str, Any]:
    names = [sheet.find(name, "data.text") for name in names_in(config.text or "text")]
    for name in set(names) & set(special):
        raise UsageError(f"'{name}' is the label or the client. Take it out of data.text.")
    rows = zip(*(text_of(sheet, name).to_pylist() for name in names), strict=True)
    tokens = [
        # Interned, so that a word which occurs a million times is held once.
        [*map(sys.intern, _TOKEN.findall(" ".join(row).lower()))]
        for row in console.track(rows, "splitting text", len(sheet))
    ]
    if empty := tokens.count([]):
        warnings.append(f"{sheet.path}: {empty:,} rows have no words; they are kept.")
    words, counts = labels.count_all(tokens)
    return {"x": counts, "words": words}
