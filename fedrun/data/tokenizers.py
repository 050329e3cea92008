"""From texts to token ids, by a vocabulary of the training rows or by a pretrained model's."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from fedrun.data.words import word_pattern, words_of
from fedrun.errors import UsageError
from fedrun.support import hub

_SPECIAL = ["<padding>", "<unknown>", "<start>", "<end>"]
UNKNOWN, _START, _END = 1, 2, 3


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
        counts = Counter(t for own in (words_of(texts, pattern) if pattern else texts) for t in own)
        return cls(_SPECIAL + sorted(counts, key=lambda own: (-counts[own], own))[:most], pattern)

    @property
    def count(self) -> int:
        return len(self.tokens)

    def framed(self, texts: list[str]) -> list[list[int]]:
        """Between a start and an end."""
        return [[_START, *own, _END] for own in self.cut(texts, None)]

    def cut(self, texts: list[str], length: int | None) -> list[list[int]]:
        ids = {token: number for number, token in enumerate(self.tokens)}
        split = words_of(texts, self.pattern) if self.pattern else texts
        return [[ids.get(token, UNKNOWN) for token in own[:length]] for own in split]

    def spelled(self, token: int) -> str:
        return self.tokens[token]


@dataclass(frozen=True)
class ModelsOwn:
    source: str
    padding = -1  # Many have no token for it, and the model makes its mask from this.

    @property
    def count(self) -> int:
        return int(self._config.vocab_size)

    @property
    def longest(self) -> int | None:
        positions = getattr(self._config, "max_position_embeddings", None)
        return positions and min(positions, self._tokenizer.model_max_length)

    def framed(self, texts: list[str]) -> list[list[int]]:
        tokenizer = self._tokenizer
        end = tokenizer.eos_token_id
        start = end if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        if end is None:
            raise UsageError(
                f"model.source={self.source} has no token that ends a text. Choose a causal "
                f"language model, such as {hub.DEFAULTS['next_token']}."
            )
        return [[start, *own, end] for own in tokenizer(texts, add_special_tokens=False).input_ids]

    def cut(self, texts: list[str], length: int | None) -> list[list[int]]:
        return self._tokenizer(texts, truncation=bool(length), max_length=length).input_ids

    def spelled(self, token: int) -> str:
        return self._tokenizer.decode([token])

    @cached_property
    def _config(self) -> Any:
        return self._loaded(hub.transformers().AutoConfig)

    @cached_property
    def _tokenizer(self) -> Any:
        return self._loaded(hub.transformers().AutoTokenizer)

    def _loaded(self, kind: Any) -> Any:
        if not any(hub.folder_of(self.source).glob("tokenizer*")):
            raise UsageError(f"model.source={self.source} has no tokenizer, and this data is text.")
        try:
            return kind.from_pretrained(hub.folder_of(self.source), trust_remote_code=False)
        except (OSError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise UsageError(f"model.source={self.source} cannot be loaded: {cause}") from None


Tokenizer = Vocabulary | ModelsOwn


def restored(fields: dict[str, Any]) -> Tokenizer:
    return ModelsOwn(**fields) if "source" in fields else Vocabulary(**fields)
