"""The steps that turn a text into a bag of words."""

import re
import sys
import unicodedata
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from scipy import sparse

from fedrun.data.examples import Examples, Matrix
from fedrun.data.prepare import hashing, labels
from fedrun.data.prepare.step import Step
from fedrun.errors import UsageError
from fedrun.support import console

_COMBINING_MARKS = ("Mn", "Mc")  # Unicode categories


@dataclass
class WordShares(Step):
    """The base class of steps whose features are word counts divided by the text's length."""

    pattern: str  # the regular expression of a word
    # If this is false, texts are split at white space, as in TensorFlow Federated.
    lower_case: bool = field(default=True, kw_only=True)

    def stored(self) -> dict[str, Any]:
        return {"token_pattern": self.pattern, "lower_case": self.lower_case}

    def _split(self, rows: Examples) -> list[list[str]]:
        texts = rows.x.tolist()
        return split_words(texts, self.pattern) if self.lower_case else [*map(str.split, texts)]


@dataclass
class BagOfWords(WordShares):
    """Give each of the most frequent words a feature.

    The rows to transform hold texts, or else the counts of `counted_words`. Training uses counts,
    because a reader can cache them before the vocabulary is known.
    """

    counted_words: list[str] = field(default_factory=list)
    max_words: int = 0
    path: str | None = None  # of the data, for messages
    vocabulary: list[str] = field(default_factory=list)

    def fit(self, rows: Examples) -> None:
        columns = labels.most_frequent(rows.x, self.max_words)
        if not len(columns):
            raise UsageError(f"{self.path}: the training rows hold no words. Check data.text.")
        self.vocabulary = [self.counted_words[column] for column in columns]

    def transform(self, rows: Examples) -> Examples:
        if sparse.issparse(rows.x):
            columns = labels.positions(self.counted_words)
            counts = rows.x[:, [columns[word] for word in self.vocabulary]]
            lengths = rows.x.sum(axis=1)
        else:
            texts = self._split(rows)
            counts = labels.count_matrix(texts, labels.positions(self.vocabulary))
            lengths = [len(words) for words in texts]
        return replace(rows, x=labels.shares(counts, lengths))

    def stored(self) -> dict[str, Any]:
        return {"vocabulary": self.vocabulary} | super().stored()


@dataclass
class HashedWords(WordShares):
    """Give each hash bucket of words a feature. Nothing is fitted, so this suits private data."""

    buckets: int

    def transform(self, rows: Examples) -> Examples:
        texts = self._split(rows)
        columns = {word: hashing.bucket(word, self.buckets) for word in set().union(*texts)}
        counts = labels.count_matrix(texts, columns, width=self.buckets)
        return replace(rows, x=labels.shares(counts, [len(words) for words in texts]))

    def stored(self) -> dict[str, Any]:
        return {"word_buckets": self.buckets} | super().stored()


def split_words(texts: list[str], pattern: str) -> list[list[str]]:
    find = re.compile(pattern).findall
    # The words are interned, so that a word which occurs a million times is held once.
    tracked = console.track(texts, "splitting text", len(texts))
    return [[*map(sys.intern, find(text.lower()))] for text in tracked]


def count_words(texts: list[str], pattern: str) -> tuple[list[str], Matrix]:
    return labels.count_all(split_words(texts, pattern))


def find_word_pattern(texts: list[str]) -> str:
    """Return the regular expression of a word in these texts.

    Python's word characters lack the combining marks with which Indic scripts write vowels.
    """
    letters = set().union(*(text.lower() for text in texts if not text.isascii()))
    marks = "".join(sorted(c for c in letters if unicodedata.category(c) in _COMBINING_MARKS))
    if marks and any(re.search(rf"\w[{marks}]+\w", text.lower()) for text in texts):
        return rf"\w[\w{marks}]*"
    return r"\w+"


@cache
def universal_word_pattern() -> str:
    """Return the regular expression of a word in any script. It depends on no text."""
    letters = map(chr, range(0x20000))
    marks = "".join(c for c in letters if unicodedata.category(c) in _COMBINING_MARKS)
    return rf"\w[\w{marks}]*"
