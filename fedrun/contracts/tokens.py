"""The contract between a model and inputs that are token ids."""

from dataclasses import dataclass

import numpy as np

NO_TARGET = -1  # the target at a padding position


@dataclass(frozen=True)
class TokenSpec:
    """What a model's constructor is told about the token ids, in its argument `token_spec`."""

    count: int  # the size of the vocabulary; all ids are below it
    padding: int | None  # the id that fills up a shorter row
    per_position: bool  # whether to predict each next token, with outputs [rows, positions, count]


def last_positions(ids: np.ndarray, padding: int | None) -> np.ndarray:
    """Return the position of each row's last token that is not padding."""
    return ids.shape[1] - 1 - (ids != padding)[:, ::-1].argmax(1)
