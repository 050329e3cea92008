"""From texts to token ids, by a vocabulary of the training rows or by a pretrained model's."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from fedrun.data.prepare import hashing
from fedrun.data.prepare.words import word_pattern, words_of
from fedrun.errors import UsageError
from fedrun.support import hub

_SPECIAL = ["<padding>", "<unknown>", "<start>", "<end>"]
UNKNOWN, _START, _END = 1, 2, 3
# What stood between documents in pretraining. A chat model's bos and eos mark its messages instead.
_DOCUMENT_SEPARATORS = ["<|endoftext|>", "<|end_of_text|>"]


@dataclass(frozen=True)
class Vocabulary:
    """Of words, or without a pattern of characters."""

    tokens: list[str]
    pattern: str | None
    padding = 0
    longest = None

    @classmethod
    def learnt(cls, texts: list[str], by_word: bool, most: int) -> Self:
        pattern = word_pattern(texts) if by_word else None
        split = words_of(texts, pattern) if pattern else texts
        counts = Counter(token for text in split for token in text)
        by_frequency = sorted(counts, key=lambda token: (-counts[token], token))
        return cls(_SPECIAL + by_frequency[:most], pattern)

    @property
    def count(self) -> int:
        return len(self.tokens)

    def framed(self, texts: list[str]) -> list[list[int]]:
        """Between a start and an end."""
        return [[_START, *ids, _END] for ids in self.cut(texts, None)]

    def cut(self, texts: list[str], length: int | None) -> list[list[int]]:
        ids = {token: number for number, token in enumerate(self.tokens)}
        split = words_of(texts, self.pattern) if self.pattern else texts
        return [[ids.get(token, UNKNOWN) for token in text[:length]] for text in split]

    def spelled(self, token: int) -> str:
        return self.tokens[token]


@dataclass(frozen=True)
class Hashed:
    """Ids that no text has decided. Below U+0100, a character has an id to itself."""

    buckets: int
    pattern: str | None
    padding = 0
    longest = None

    @property
    def count(self) -> int:
        return len(_SPECIAL) + self.buckets

    def framed(self, texts: list[str]) -> list[list[int]]:
        return [[_START, *ids, _END] for ids in self.cut(texts, None)]

    def cut(self, texts: list[str], length: int | None) -> list[list[int]]:
        split = words_of(texts, self.pattern) if self.pattern else texts
        return [[len(_SPECIAL) + self._bucket(token) for token in text[:length]] for text in split]

    def spelled(self, token: int) -> str:
        bucket = token - len(_SPECIAL)
        if bucket < 0:
            return _SPECIAL[token]
        return f"#{bucket}" if self.pattern else chr(bucket)

    def _bucket(self, token: str) -> int:
        return hashing.bucket(token, self.buckets) if self.pattern else ord(token) % self.buckets


@dataclass(frozen=True)
class ModelsOwn:
    source: str
    chat_markers: bool = True  # whether a chat model's texts start and end as its messages do
    padding = -1  # Many have no token for it, and the model makes its mask from this.

    @property
    def count(self) -> int:
        return int(self._config.vocab_size)

    @property
    def longest(self) -> int | None:
        positions = getattr(self._config, "max_position_embeddings", None)
        return positions and min(positions, self._tokenizer.model_max_length)

    def framed(self, texts: list[str]) -> list[list[int]]:
        start, end = self._start_and_end()
        encoded = self._tokenizer(texts, add_special_tokens=False).input_ids
        return [[start, *ids, end] for ids in encoded]

    def cut(self, texts: list[str], length: int | None) -> list[list[int]]:
        return self._tokenizer(texts, truncation=bool(length), max_length=length).input_ids

    def spelled(self, token: int) -> str:
        return self._tokenizer.decode([token])

    def _start_and_end(self) -> tuple[int, int]:
        tokenizer = self._tokenizer
        start, end = tokenizer.bos_token_id, tokenizer.eos_token_id
        added = tokenizer.get_added_vocab()
        separators = [added[token] for token in _DOCUMENT_SEPARATORS if token in added]
        if separators and not self.chat_markers:
            end = separators[0]
            if tokenizer("").input_ids[:1] != [start]:  # It does not start plain text.
                start = None
        if end is None:
            raise UsageError(
                f"model.source={self.source} has no token that ends a text. Choose a causal "
                f"language model, such as {hub.DEFAULTS['next_token']}."
            )
        return end if start is None else start, end

    @cached_property
    def _config(self) -> Any:
        config = hub.load("AutoConfig", self.source).get_text_config()
        if not hasattr(config, "vocab_size"):
            raise self._reads_no_text()
        return config

    @cached_property
    def _tokenizer(self) -> Any:
        if not any(hub.folder_of(self.source).glob("tokenizer*")):
            raise self._reads_no_text()
        return hub.load("AutoTokenizer", self.source)

    def _reads_no_text(self) -> UsageError:
        return UsageError(f"model.source={self.source} has no tokenizer, and this data is text.")


Tokenizer = Vocabulary | Hashed | ModelsOwn


def restored(fields: dict[str, Any]) -> Tokenizer:
    if "buckets" in fields:
        return Hashed(**fields)
    return ModelsOwn(**fields) if "source" in fields else Vocabulary(**fields)
