"""What a model is told about inputs that are token ids."""

from dataclasses import dataclass

NO_TARGET = -1  # at a position that only pads


@dataclass(frozen=True)
class TokenSpec:
    count: int  # All ids are below it.
    padding: int | None  # the id that fills up a shorter row
    per_position: bool  # whether the outputs are [rows, positions, count], for the next token
