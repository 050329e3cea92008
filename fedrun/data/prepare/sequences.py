"""Rows of token ids, from texts or from arrays, with a target for each row or each position."""

from dataclasses import asdict, replace
from typing import Any, cast

import numpy as np
from scipy import sparse

from fedrun.config.schema import Data, Settings
from fedrun.contracts.tokens import NO_TARGET, TokenSpec
from fedrun.data.examples import Encoder, Examples, Source, learns_nothing
from fedrun.data.io.cache import fingerprint
from fedrun.data.prepare import hashing, words
from fedrun.data.prepare.tokenizers import UNKNOWN, Hashed, Tokenizer, Vocabulary
from fedrun.errors import UsageError
from fedrun.support import console, limits

_WINDOW, _LONGEST = 80, 128  # tokens, for the next token and for a whole text


def tokenizer_for(settings: Settings) -> str:
    """A bag has no order, so what needs one gets its usual tokens in place of that default."""
    if settings.model.traits.brings_tokenizer:
        return "model"
    if settings.data.tokenizer != "bag":
        return settings.data.tokenizer
    if settings.data.task == "next_token":
        return "chars"
    return "words" if settings.model.traits.needs_sequences else "bag"


def with_tokens(source: Source, settings: Settings) -> Source:
    if (texts := source.texts) is not None:
        source = replace(source, identity=fingerprint(source.fingerprint, texts))
        kind = tokenizer_for(settings)
        if "data.tokenizer" in (settings.adaptable or ()) and _are_letters(source):
            if kind == "bag" or (kind == "words" and settings.data.protect is True):
                raise UsageError(
                    f"Texts such as '{texts[0][:40]}' are runs of letters, in which words "
                    "tell nothing. To read them as words anyway, set data.tokenizer=bag.",
                    {"model": "lstm", "data.tokenizer": "chars"},
                )
            kind = "chars" if kind == "words" else kind
        if kind == "bag":
            return _as_bag(source, settings.data)
        given = settings.model_hooks.tokenizer(source, settings)
        return _tokenized(source, settings.data, kind, given)
    if source.task == "next_token":
        return _shifted(source, settings.data)
    if settings.data.traits.may_hold_token_ids and not settings.data.unit_norm:
        xs = [cast(Examples, own).x for own in source.splits.values()]
        if all(are_ids(x[:5]) for x in xs) and all(map(are_ids, xs)):
            spec = TokenSpec(int(max(map(np.max, xs))) + 1, _padding(xs, settings.data), False)
            return replace(source, preparation=source.preparation | {"tokens": asdict(spec)})
    return source


def _are_letters(source: Source) -> bool:
    """Windows of one length with the next letter as their label, or single words that are new."""
    texts, labels = source.texts or [], source.labels or []
    are_windows = len(set(map(len, texts))) == 1 and len(labels) > 5
    if are_windows and all(isinstance(label, str) and len(label) == 1 for label in labels):
        return True
    is_one_word = sum(text.isalnum() for text in texts) > 0.9 * len(texts)
    return is_one_word and len(set(texts)) > 0.9 * len(texts)


def are_ids(x: Any) -> bool:
    return not sparse.issparse(x) and x.ndim == 2 and x.min() >= 0 and not (x % 1).any()


def padded(rows: list[list[int]], length: int, padding: int) -> np.ndarray:
    limits.check_fits(8 * len(rows) * length, f"{len(rows):,} rows of data.max_length={length:,}")
    ids = np.full((len(rows), length), padding, np.int32)
    for place, row in zip(ids, rows, strict=True):
        place[: len(row)] = row
    return ids


def last_places(x: np.ndarray, padding: int | None) -> np.ndarray:
    """Where each row's last token is."""
    return x.shape[1] - 1 - (x != padding)[:, ::-1].argmax(1)


def _as_bag(source: Source, config: Data) -> Source:
    texts, splits = source.texts or [], cast(dict[str, Any], source.splits)
    pattern = hashing.word_pattern() if config.protect is True else None
    if pattern and learns_nothing(config):
        x = hashing.word_shares(words.words_of(texts, pattern), config.max_words)
        hashed = {k: replace(v, x=x[v.x[:, 0].astype(int)]) for k, v in splits.items()}
        learnt = {"word_buckets": config.max_words, "token_pattern": pattern, "lower_case": True}
        return replace(source, **hashed, preparation=source.preparation | learnt)
    found = words.word_counts(texts, pattern)
    counted = {k: replace(v, x=found["x"][v.x[:, 0].astype(int)]) for k, v in splits.items()}
    return replace(source, **counted, fits=[*source.fits, words.top_words(found, config)])


def _tokenized(source: Source, config: Data, kind: str, given: Tokenizer | None) -> Source:
    per_position, all_texts = source.task == "next_token", source.texts or []

    if given is None and learns_nothing(config):
        by_word = kind == "words"
        given = Hashed(config.max_words, hashing.word_pattern()) if by_word else Hashed(256, None)

    def texts(rows: Examples) -> list[str]:
        return [all_texts[int(number)] for number in rows.x[:, 0]]

    def fit(train: Examples) -> tuple[Encoder, dict[str, Any]]:
        tokenizer = given or Vocabulary.learnt(texts(train), kind == "words", config.max_words)
        length = config.max_length or (_WINDOW if per_position else _LONGEST)
        if (longest := tokenizer.longest or length) < length and config.max_length:
            raise UsageError(f"The model takes {longest} tokens.", {"data.max_length": longest})
        length, lay_out = min(length, longest), _windows if per_position else _whole

        def encode(rows: Examples) -> Examples:
            return lay_out(rows, texts(rows), tokenizer, length, rows is train)

        spec = TokenSpec(tokenizer.count, tokenizer.padding, per_position)
        return encode, {"tokenizer": asdict(tokenizer), "tokens": asdict(spec)}

    return replace(source, fits=[*source.fits, fit])


def _whole(
    rows: Examples, texts: list[str], tokenizer: Tokenizer, length: int, is_training: bool
) -> Examples:
    ids = tokenizer.cut(texts, length)
    if is_training and (full := np.mean([len(own) == length for own in ids])) >= 0.01:
        console.warn(f"{full:.0%} of the texts reach data.max_length={length}, where they are cut.")
    return replace(rows, x=padded(ids, length, tokenizer.padding))


def _windows(
    rows: Examples, texts: list[str], tokenizer: Tokenizer, length: int, is_training: bool
) -> Examples:
    """Every token of a text, and its end, is the target once."""
    framed = tokenizer.framed(texts)
    starts = [(row, at) for row, own in enumerate(framed) for at in range(0, len(own) - 1, length)]
    windows = [framed[row][at : at + length + 1] for row, at in starts]
    y = padded([own[1:] for own in windows], length, NO_TARGET)
    unknown = (y == UNKNOWN).sum() / (y != NO_TARGET).sum()
    if isinstance(tokenizer, Vocabulary) and not is_training and unknown >= 0.02:
        console.warn(
            f"{unknown:.0%} of a held-out split's tokens are not in the vocabulary. They count as "
            "one token, which flatters the scores."
        )
    client = None if rows.client is None else rows.client[[row for row, _ in starts]]
    return Examples(padded([own[:-1] for own in windows], length, tokenizer.padding), y, client)


def _shifted(source: Source, config: Data) -> Source:
    """Arrays of ids. Their targets are given for all positions, for the last, or not at all."""
    splits: dict[str, Any] = source.splits
    if not all(are_ids(own.x) for own in splits.values()):
        raise UsageError("data.task=next_token needs texts, or rows of whole numbers from 0.")
    padding = _padding([own.x for own in splits.values()], config)
    for name, rows in splits.items():
        x, y = rows.x.astype(np.int64), rows.y
        if y.shape[1:] == (0,):
            x, y = x[:, :-1], x[:, 1:]
        elif y.ndim == 1:
            is_last = np.arange(x.shape[1]) == last_places(x, padding)[:, None]
            y = np.where(is_last, y[:, None], NO_TARGET)
        if y.shape != x.shape or y.dtype.kind not in "iuf" or (y % 1).any():
            raise UsageError(
                f"y_{name} needs a token's id for each row of x_{name}, or for each position. "
                "Without it, each position's target is the next id in its row."
            )
        y = np.where((x == padding) | (y == padding) | (y < 0), NO_TARGET, y.astype(np.int64))
        if not len(has_targets := np.flatnonzero((y != NO_TARGET).any(1))):
            raise UsageError(f"x_{name} has no token with another after it. Check data.padding.")
        splits[name] = Examples(x, y, rows.client).take(has_targets)
    count = max(int(own.max()) for rows in splits.values() for own in (rows.x, rows.y)) + 1
    tokens = {"tokens": asdict(TokenSpec(count, padding, per_position=True))}
    return replace(source, **splits, preparation=source.preparation | tokens)


def _padding(xs: list[np.ndarray], config: Data) -> int | None:
    """By default 0, unless it ever stands between two other ids."""
    if config.padding is None or type(config.padding) is int:
        return config.padding
    spans = ((last_places(x, 0) + 1 - (x != 0).argmax(1), (x != 0).sum(1)) for x in xs)
    return None if any(((span > real) & (real > 0)).any() for span, real in spans) else 0
