"""What a partition returns. A partition is a function that divides rows among clients."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Division:
    """A division of rows among clients. A partition may also return just the value of `clients`."""

    # Either a client's number for each row, or each client's row numbers as a list or a dict.
    clients: np.ndarray | Sequence[Any] | Mapping[Any, Any]
    remark: str = ""  # for the run's header
    # The row numbers of "test" or "val". Only a partition that comes before the split gives them.
    held_out: Mapping[str, np.ndarray] = field(default_factory=dict)
