"""Features for words and categories that need no vocabulary, and so learn nothing from any row."""

import unicodedata
import zlib
from collections.abc import Sequence
from functools import cache

from fedrun.data.examples import Matrix
from fedrun.data.prepare import labels

CATEGORY_BUCKETS = 64  # for each column of a table


def bucket(text: str, buckets: int) -> int:
    return zlib.crc32(text.encode(errors="replace")) % buckets


def category(value: str) -> str:
    """The name of a value's bucket."""
    return f"#{bucket(value, CATEGORY_BUCKETS)}"


def word_shares(texts: Sequence[Sequence[str]], buckets: int) -> Matrix:
    """Each bucket's share of each text's words."""
    columns = {word: bucket(word, buckets) for word in set().union(*texts)}
    counts = labels.count_matrix(texts, columns, width=buckets)
    return labels.shares(counts, [len(words) for words in texts])


@cache
def word_pattern() -> str:
    """For words in any script, with the combining marks that Python's word characters lack."""
    marks = (chr(code) for code in range(0x20000))
    return rf"\w[\w{''.join(m for m in marks if unicodedata.category(m) in ('Mn', 'Mc'))}]*"
