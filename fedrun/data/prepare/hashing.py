"""Hash buckets for words and categories. Unlike a vocabulary, they learn nothing from any row."""

import zlib

CATEGORY_BUCKETS = 64  # for each column of a table


def bucket(text: str, buckets: int) -> int:
    return zlib.crc32(text.encode(errors="replace")) % buckets


def category(value: str) -> str:
    return f"#{bucket(value, CATEGORY_BUCKETS)}"
