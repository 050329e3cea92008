"""Choose how texts are encoded, and turn texts or arrays into rows of token ids."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from fedrun.config.schema import Data, Settings
from fedrun.contracts.tokens import NO_TARGET, TokenSpec
from fedrun.data.examples import Examples, Source, forbids_fitting
from fedrun.data.io.cache import fingerprint
from fedrun.data.prepare import words
from fedrun.data.prepare.step import Step
from fedrun.data.prepare.tokenizers import UNKNOWN, HashingTokenizer, Tokenizer, Vocabulary
from fedrun.errors import UsageError
from fedrun.support import console, limits

_WINDOW_LENGTH, _TEXT_LENGTH = 80, 128  # the defaults for next-token and labelled data


@dataclass
class TokenIds(Step):
    tokenizer: Tokenizer  # `fit` replaces a `Vocabulary`, and keeps any other tokenizer.
    length: int
    per_position: bool  # whether each position has the next token as its target
    by_word: bool = False  # These two say which vocabulary to fit.
    max_tokens: int = 0

    def fit(self, rows: Examples) -> None:
        if isinstance(self.tokenizer, Vocabulary):
            self.tokenizer = Vocabulary.of_texts(rows.x.tolist(), self.by_word, self.max_tokens)

    def transform(self, rows: Examples) -> Examples:
        texts = rows.x.tolist()
        if not self.per_position:
            ids = self.tokenizer.encode(texts, self.length)
        elif rows.y is None:  # To continue a text, the model reads the text's last tokens.
            ids = [text[:-1][-self.length :] for text in self.tokenizer.encode_with_ends(texts)]
        else:
            return self._cut_into_windows(rows, self.tokenizer.encode_with_ends(texts))
        return replace(rows, x=self._pad(ids, self.tokenizer.padding))

    def stored(self) -> dict[str, Any]:
        return {"tokenizer": asdict(self.tokenizer)}

    def changed_facts(self) -> dict[str, Any]:
        tokenizer = self.tokenizer
        return {"tokens": TokenSpec(tokenizer.count, tokenizer.padding, self.per_position)}

    def warn_about(self, transformed: Examples, was_fitted_on: bool) -> None:
        if was_fitted_on and not self.per_position:
            full = np.mean(transformed.x[:, -1] != self.tokenizer.padding)
            if full >= 0.01:
                limit = f"data.max_length={self.length}"
                console.warn(f"{full:.0%} of the texts reach {limit}, where they are cut.")
        if not was_fitted_on and self.per_position and isinstance(self.tokenizer, Vocabulary):
            unknown = (transformed.y == UNKNOWN).sum() / (transformed.y != NO_TARGET).sum()
            if unknown >= 0.02:
                console.warn(
                    f"{unknown:.0%} of a held-out split's tokens are not in the vocabulary. They "
                    "count as one token, which flatters the scores."
                )

    def _cut_into_windows(self, rows: Examples, texts: list[list[int]]) -> Examples:
        """Cut the texts into rows so that each token, including the end token, is a target once."""
        windows, origins = [], []
        for row, ids in enumerate(texts):
            for start in range(0, len(ids) - 1, self.length):
                windows.append(ids[start : start + self.length + 1])
                origins.append(row)
        x = self._pad([window[:-1] for window in windows], self.tokenizer.padding)
        y = self._pad([window[1:] for window in windows], NO_TARGET)
        return replace(rows, x=x, y=y, client=None if rows.client is None else rows.client[origins])

    def _pad(self, rows: list[list[int]], padding: int) -> np.ndarray:
        what = f"{len(rows):,} rows of data.max_length={self.length:,}"
        limits.check_fits(8 * len(rows) * self.length, what)
        padded = np.full((len(rows), self.length), padding, np.int32)
        for padded_row, row in zip(padded, rows, strict=True):
            padded_row[: len(row)] = row
        return padded


def choose_tokenizer(settings: Settings) -> str:
    """Return the kind of tokenizer. Models that need sequences get tokens, not a bag of words."""
    if settings.model.traits.brings_tokenizer:
        return "model"
    if settings.data.tokenizer != "bag":
        return settings.data.tokenizer
    if settings.data.task == "next_token":
        return "chars"
    return "words" if settings.model.traits.needs_sequences else "bag"


def with_tokens(source: Source, settings: Settings) -> Source:
    """Add the step that encodes texts or, for arrays, note whether they may hold token ids."""
    if source.texts is not None:
        return _with_text_step(source, source.texts, settings)
    if source.task == "next_token":
        return _with_next_token_targets(source, settings.data)
    if settings.data.traits.may_hold_token_ids and not settings.data.unit_norm:
        xs = [rows.x for rows in source.splits.values()]
        if all(are_token_ids(x[:5]) for x in xs) and all(map(are_token_ids, xs)):
            count = int(max(map(np.max, xs))) + 1
            return replace(source, tokens=TokenSpec(count, _find_padding(xs, settings.data), False))
    return source


def are_token_ids(x: Any) -> bool:
    return not sparse.issparse(x) and x.ndim == 2 and x.min() >= 0 and not (x % 1).any()


def last_positions(x: np.ndarray, padding: int | None) -> np.ndarray:
    return x.shape[1] - 1 - (x != padding)[:, ::-1].argmax(1)


def _with_text_step(source: Source, texts: list[str], settings: Settings) -> Source:
    source = replace(source, identity=fingerprint(source.fingerprint, texts))
    kind = choose_tokenizer(settings)
    if "data.tokenizer" in (settings.adaptable or ()) and _are_letters(texts, source.labels or []):
        if kind == "bag" or (kind == "words" and settings.data.protect is True):
            raise UsageError(
                f"Texts such as '{texts[0][:40]}' are runs of letters, in which words "
                "tell nothing. To read them as words anyway, set data.tokenizer=bag.",
                {"model": "lstm", "data.tokenizer": "chars"},
            )
        kind = "chars" if kind == "words" else kind
    if kind == "bag":
        return _with_bag_of_words(source, texts, settings.data)
    return source.with_step(_token_step(source, settings, by_word=kind == "words"))


def _are_letters(texts: list[str], labels: list[Any]) -> bool:
    """Return whether texts need character tokens: they are single words, or labelled by letters."""
    are_windows = len(set(map(len, texts))) == 1 and len(labels) > 5
    if are_windows and all(isinstance(label, str) and len(label) == 1 for label in labels):
        return True
    is_one_word = sum(text.isalnum() for text in texts) > 0.9 * len(texts)
    return is_one_word and len(set(texts)) > 0.9 * len(texts)


def _with_bag_of_words(source: Source, texts: list[str], config: Data) -> Source:
    is_protected = config.protect is True
    pattern = words.universal_word_pattern() if is_protected else words.find_word_pattern(texts)
    if forbids_fitting(config):
        hashed = words.HashedWords(pattern, config.max_words)
        encoded = source.map_splits(lambda rows: hashed.transform(source.look_up_texts(rows)))
        return replace(encoded, texts=None, applied_steps=[hashed])
    all_words, counts = words.count_words(texts, pattern)
    counted = source.map_splits(lambda rows: replace(rows, x=counts[rows.x[:, 0].astype(int)]))
    step = words.BagOfWords(pattern, all_words, config.max_words, config.path)
    return replace(counted, texts=None).with_step(step)


def _token_step(source: Source, settings: Settings, by_word: bool) -> TokenIds:
    config, per_position = settings.data, source.task == "next_token"
    tokenizer = settings.model_hooks.tokenizer(source, settings) or Vocabulary([], None)
    if isinstance(tokenizer, Vocabulary) and forbids_fitting(config):
        pattern = words.universal_word_pattern() if by_word else None
        tokenizer = HashingTokenizer(config.max_words if by_word else 256, pattern)
    length = config.max_length or (_WINDOW_LENGTH if per_position else _TEXT_LENGTH)
    longest = tokenizer.longest or length
    if longest < length and config.max_length:
        raise UsageError(f"The model takes {longest} tokens.", {"data.max_length": longest})
    return TokenIds(tokenizer, min(length, longest), per_position, by_word, config.max_words)


def _with_next_token_targets(source: Source, config: Data) -> Source:
    """Build next-token targets. The given y may have an id per position, one per row, or none."""
    splits = source.splits
    if not all(are_token_ids(rows.x) for rows in splits.values()):
        raise UsageError("data.task=next_token needs texts, or rows of whole numbers from 0.")
    padding = _find_padding([rows.x for rows in splits.values()], config)
    for name, rows in splits.items():
        x, y = rows.x.astype(np.int64), rows.y
        if y.shape[1:] == (0,):
            x, y = x[:, :-1], x[:, 1:]
        elif y.ndim == 1:
            is_last = np.arange(x.shape[1]) == last_positions(x, padding)[:, None]
            y = np.where(is_last, y[:, None], NO_TARGET)
        if y.shape != x.shape or y.dtype.kind not in "iuf" or (y % 1).any():
            raise UsageError(
                f"y_{name} needs a token's id for each row of x_{name}, or for each position. "
                "Without it, each position's target is the next id in its row."
            )
        y = np.where((x == padding) | (y == padding) | (y < 0), NO_TARGET, y.astype(np.int64))
        with_targets = np.flatnonzero((y != NO_TARGET).any(1))
        if not len(with_targets):
            raise UsageError(f"x_{name} has no token with another after it. Check data.padding.")
        splits[name] = replace(rows, x=x, y=y).take(with_targets)
    count = max(int(max(rows.x.max(), rows.y.max())) for rows in splits.values()) + 1
    return replace(source, **splits, tokens=TokenSpec(count, padding, per_position=True))


def _find_padding(xs: list[np.ndarray], config: Data) -> int | None:
    """Return the padding id. By default it is 0, or None if a 0 stands between two other ids."""
    if config.padding is None or type(config.padding) is int:
        return config.padding
    for x in xs:
        span, tokens = last_positions(x, 0) + 1 - (x != 0).argmax(1), (x != 0).sum(1)
        if ((span > tokens) & (tokens > 0)).any():
            return None
    return 0
