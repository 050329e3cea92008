"""The step that turns texts into rows of token ids."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from fedrun.contracts.tokens import NO_TARGET, TokenSpec
from fedrun.data.examples import Examples, pick
from fedrun.data.prepare.step import Step
from fedrun.data.prepare.tokenizers import UNKNOWN, Tokenizer, Vocabulary
from fedrun.support import console, limits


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
        client, group = (pick(key, np.array(origins, int)) for key in (rows.client, rows.group))
        return replace(rows, x=x, y=y, client=client, group=group)

    def _pad(self, rows: list[list[int]], padding: int) -> np.ndarray:
        what = f"{len(rows):,} rows of data.max_length={self.length:,}"
        limits.check_fits(8 * len(rows) * self.length, what)
        padded = np.full((len(rows), self.length), padding, np.int32)
        for padded_row, row in zip(padded, rows, strict=True):
            padded_row[: len(row)] = row
        return padded
