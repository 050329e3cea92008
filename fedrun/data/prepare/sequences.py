"""Choose how texts are encoded, and find the token ids and next-token targets in arrays."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from fedrun.config.schema import Data, Settings
from fedrun.contracts.tokens import NO_TARGET, TokenSpec, last_positions
from fedrun.data.examples import Examples, Source, forbids_fitting
from fedrun.data.io.cache import fingerprint
from fedrun.data.prepare import chat, words
from fedrun.data.prepare.token_ids import TokenIds
from fedrun.data.prepare.tokenizers import HashingTokenizer, Vocabulary
from fedrun.errors import UsageError

_WINDOW_LENGTH, _TEXT_LENGTH = 80, 128  # the defaults for next-token and labelled data
_CHAT_LENGTH = 512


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
    if source.is_streamed:
        return source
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


def _with_text_step(source: Source, texts: list[str], settings: Settings) -> Source:
    source = replace(source, identity=fingerprint(source.fingerprint, texts))
    kind = choose_tokenizer(settings)
    if kind == "bag" and source.task == "next_token":  # The file, and no setting, gave the task.
        kind = "words"
    if chat.columns_of(settings.data):
        if kind != "model":
            raise UsageError(
                "Instruction data needs a model's chat template.", {"model": "pretrained"}
            )
        return source.with_step(_token_step(source, settings, by_word=False))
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
    step, length = TokenIds, _WINDOW_LENGTH if per_position else _TEXT_LENGTH
    if chat.columns_of(config):
        step, length = chat.ChatTokens, _CHAT_LENGTH
    length = config.max_length or length
    longest = tokenizer.longest or length
    if longest < length and config.max_length:
        raise UsageError(f"The model takes {longest} tokens.", {"data.max_length": longest})
    return step(tokenizer, min(length, longest), per_position, by_word, config.max_words)


def _with_next_token_targets(source: Source, config: Data) -> Source:
    splits = source.splits
    if not all(are_token_ids(rows.x) for rows in splits.values()):
        raise UsageError("data.task=next_token needs texts, or rows of whole numbers from 0.")
    padding = _find_padding([rows.x for rows in splits.values()], config)
    for name, rows in splits.items():
        splits[name] = with_next_tokens(rows, padding, f"_{name}")
    count = max(int(max(rows.x.max(), rows.y.max())) for rows in splits.values()) + 1
    return replace(source, **splits, tokens=TokenSpec(count, padding, per_position=True))


def with_next_tokens(rows: Examples, padding: int | None, suffix: str) -> Examples:
    """Build next-token targets. The given y may have an id per position, one per row, or none.

    Messages call the arrays x and y, with the `suffix`.
    """
    x, y = rows.x.astype(np.int64), rows.y
    if y.shape[1:] == (0,):
        x, y = x[:, :-1], x[:, 1:]
    elif y.ndim == 1:
        is_last = np.arange(x.shape[1]) == last_positions(x, padding)[:, None]
        y = np.where(is_last, y[:, None], NO_TARGET)
    if y.shape != x.shape or y.dtype.kind not in "iuf" or (y % 1).any():
        raise UsageError(
            f"y{suffix} needs a token's id for each row of x{suffix}, or for each position. "
            "Without it, each position's target is the next id in its row."
        )
    y = np.where((x == padding) | (y == padding) | (y < 0), NO_TARGET, y.astype(np.int64))
    with_targets = np.flatnonzero((y != NO_TARGET).any(1))
    if not len(with_targets):
        raise UsageError(f"x{suffix} has no token with another after it. Check data.padding.")
    return replace(rows, x=x, y=y).take(with_targets)


def _find_padding(xs: list[np.ndarray], config: Data) -> int | None:
    """Return the padding id. By default it is 0, or None if a 0 stands between two other ids."""
    if config.padding is None or type(config.padding) is int:
        return config.padding
    for x in xs:
        span, tokens = last_positions(x, 0) + 1 - (x != 0).argmax(1), (x != 0).sum(1)
        if ((span > tokens) & (tokens > 0)).any():
            return None
    return 0
