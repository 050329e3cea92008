"""Text as words, and as a bag of them: feature j is word j's share of all the example's tokens."""

import re
import sys
import unicodedata
from dataclasses import replace
from typing import Any

from fedrun.config.schema import Data
from fedrun.data.examples import Encoder, Examples, Fit
from fedrun.data.prepare import labels
from fedrun.errors import UsageError
from fedrun.support import console


def words_of(texts: list[str], pattern: str) -> list[list[str]]:
    find = re.compile(pattern).findall
    # Interned, so that a word which occurs a million times is held once.
    shown = console.track(texts, "splitting text", len(texts))
    return [[*map(sys.intern, find(own.lower()))] for own in shown]


def word_pattern(texts: list[str]) -> str:
    """Python's word characters lack the combining marks that Indic scripts write vowels with."""
    letters = set().union(*(own.lower() for own in texts if not own.isascii()))
    marks = "".join(sorted(own for own in letters if unicodedata.category(own) in ("Mn", "Mc")))
    cuts_words = marks and any(re.search(rf"\w[{marks}]+\w", own.lower()) for own in texts)
    return rf"\w[\w{marks}]*" if cuts_words else r"\w+"


def word_counts(texts: list[str], pattern: str | None = None) -> dict[str, Any]:
    pattern = pattern or word_pattern(texts)
    words, counts = labels.count_all(words_of(texts, pattern))
    return {"x": counts, "words": words, "token_pattern": pattern}


def top_words(found: dict[str, Any], config: Data) -> Fit:
    """For rows of `word_counts`."""

    def fit(train: Examples) -> tuple[Encoder, dict[str, Any]]:
        kept = labels.most_frequent(train.x, config.max_words)
        if not len(kept):
            raise UsageError(f"{config.path}: the training rows hold no words. Check data.text.")

        def encode(rows: Examples) -> Examples:
            return replace(rows, x=labels.shares(rows.x[:, kept], rows.x.sum(axis=1)))

        vocabulary = [found["words"][column] for column in kept]
        pattern = found["token_pattern"]
        return encode, {"vocabulary": vocabulary, "token_pattern": pattern, "lower_case": True}

    return fit
