"""Tokenizers, which turn texts into token ids.

Each has a `count` of ids, a `padding` id, the `longest` sequence that it allows, and three methods:
`encode` gives at most `length` ids per text, `encode_with_ends` gives all of a text's ids between a
start and an end token, and `decode` gives one id's text.
"""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from fedrun.data.prepare import hashing, labels
from fedrun.data.prepare.words import find_word_pattern, split_words
from fedrun.errors import UsageError
from fedrun.support import hub

_SPECIAL = ["<padding>", "<unknown>", "<start>", "<end>"]
UNKNOWN, _START, _END = 1, 2, 3
# These stood between documents in pretraining. A chat model's bos and eos mark messages instead.
_DOCUMENT_SEPARATORS = ["<|endoftext|>", "<|end_of_text|>"]


@dataclass(frozen=True)
class Vocabulary:
    """A tokenizer that knows the most frequent words or characters of the training texts."""

    tokens: list[str]
    pattern: str | None  # the regular expression of a word, or None for characters
    padding = 0
    longest = None

    @classmethod
    def of_texts(cls, texts: list[str], by_word: bool, max_tokens: int) -> Self:
        pattern = find_word_pattern(texts) if by_word else None
        counts = Counter(token for text in _split(texts, pattern) for token in text)
        by_frequency = sorted(counts, key=lambda token: (-counts[token], token))
        return cls(_SPECIAL + by_frequency[:max_tokens], pattern)

    @property
    def count(self) -> int:
        return len(self.tokens)

    def encode_with_ends(self, texts: list[str]) -> list[list[int]]:
        return [[_START, *ids, _END] for ids in self.encode(texts, None)]

    def encode(self, texts: list[str], length: int | None) -> list[list[int]]:
        ids, split = labels.positions(self.tokens), _split(texts, self.pattern)
        return [[ids.get(token, UNKNOWN) for token in text[:length]] for text in split]

    def decode(self, token: int) -> str:
        return self.tokens[token]


@dataclass(frozen=True)
class HashingTokenizer:
    """A tokenizer that is fitted on no text. Characters below U+0100 get distinct ids."""

    buckets: int
    pattern: str | None  # the regular expression of a word, or None for characters
    padding = 0
    longest = None

    @property
    def count(self) -> int:
        return len(_SPECIAL) + self.buckets

    def encode_with_ends(self, texts: list[str]) -> list[list[int]]:
        return [[_START, *ids, _END] for ids in self.encode(texts, None)]

    def encode(self, texts: list[str], length: int | None) -> list[list[int]]:
        split = _split(texts, self.pattern)
        return [[len(_SPECIAL) + self._bucket(token) for token in text[:length]] for text in split]

    def decode(self, token: int) -> str:
        bucket = token - len(_SPECIAL)
        if bucket < 0:
            return _SPECIAL[token]
        return f"#{bucket}" if self.pattern else chr(bucket)

    def _bucket(self, token: str) -> int:
        return hashing.bucket(token, self.buckets) if self.pattern else ord(token) % self.buckets


@dataclass(frozen=True)
class PretrainedTokenizer:
    source: str
    chat_markers: bool = True  # whether a chat model's texts start and end as its messages do
    padding = -1  # Many tokenizers have no padding token. The model makes its mask from this id.

    @property
    def count(self) -> int:
        return int(self._config.vocab_size)

    @property
    def longest(self) -> int | None:
        positions = getattr(self._config, "max_position_embeddings", None)
        return min(positions, self._tokenizer.model_max_length) if positions else None

    def encode_with_ends(self, texts: list[str]) -> list[list[int]]:
        tokenizer = self._tokenizer
        start, end = tokenizer.bos_token_id, tokenizer.eos_token_id
        added = tokenizer.get_added_vocab()
        separators = [added[token] for token in _DOCUMENT_SEPARATORS if token in added]
        if separators and not self.chat_markers:
            end = separators[0]
            if tokenizer("").input_ids[:1] != [start]:  # Plain text does not start with bos.
                start = None
        if end is None:
            raise UsageError(
                f"model.source={self.source} has no token that ends a text. Choose a causal "
                f"language model, such as {hub.DEFAULTS['next_token']}."
            )
        start = end if start is None else start
        return [[start, *ids, end] for ids in self.encode_bare(texts)]

    def encode(self, texts: list[str], length: int | None) -> list[list[int]]:
        return self._tokenizer(texts, truncation=bool(length), max_length=length).input_ids

    def decode(self, token: int) -> str:
        return self._tokenizer.decode([token])

    def format_chat(self, messages: list[dict[str, str]], add_generation_prompt: bool) -> str:
        from jinja2 import TemplateError

        if not self._tokenizer.chat_template:
            problem = f"model.source={self.source} has no chat template."
            raise UsageError(problem, {"model.source": hub.DEFAULTS["chat"]})
        try:
            return self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=add_generation_prompt
            )
        except TemplateError as error:
            roles = ", ".join(message["role"] for message in messages)
            raise UsageError(f"The chat template refuses messages by {roles}: {error}") from None

    def encode_bare(self, texts: list[str]) -> list[list[int]]:
        """Encode the texts without adding tokens at their start or end."""
        return self._tokenizer(texts, add_special_tokens=False).input_ids

    def decode_text(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=True)

    @cached_property
    def _config(self) -> Any:
        config = hub.load("AutoConfig", self.source).get_text_config()
        if not hasattr(config, "vocab_size"):
            raise self._no_tokenizer_error()
        return config

    @cached_property
    def _tokenizer(self) -> Any:
        if not any(hub.folder_of(self.source).glob("tokenizer*")):
            raise self._no_tokenizer_error()
        return hub.load("AutoTokenizer", self.source)

    def _no_tokenizer_error(self) -> UsageError:
        return UsageError(f"model.source={self.source} has no tokenizer, and this data is text.")


Tokenizer = Vocabulary | HashingTokenizer | PretrainedTokenizer


def restore_tokenizer(fields: dict[str, Any]) -> Tokenizer:
    if "buckets" in fields:
        return HashingTokenizer(**fields)
    return PretrainedTokenizer(**fields) if "source" in fields else Vocabulary(**fields)


def _split(texts: list[str], pattern: str | None) -> list[Any]:
    return split_words(texts, pattern) if pattern else texts
