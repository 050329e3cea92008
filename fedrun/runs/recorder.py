"""Keeps a running job's folder up to date: metrics every round, checkpoints now and then."""

import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from fedrun.runs import checkpoint
from fedrun.runs.checkpoint import Checkpoint
from fedrun.runs.folder import METRICS, RECORD, History, metrics_lines
from fedrun.runs.loggers.tensorboard import Board
from fedrun.runs.storage import write_atomically, write_json, writing

_SHORTEST_INTERVAL_S = 30.0
_SAVING_SHARE = 0.01  # of the run's time


class Recorder:
    def __init__(
        self, folder: Path, record: dict[str, Any], history: History, every: int | str
    ) -> None:
        self.folder, self.history, self._record, self._every = folder, history, record, every
        self._due_at = time.monotonic() + _SHORTEST_INTERVAL_S
        self.set_status("running")
        write_atomically(folder / METRICS, metrics_lines(history))
        with writing(folder):
            self._metrics = (folder / METRICS).open("a")
            self.board = Board(folder, history)

    def log(self, row: dict[str, Any]) -> None:
        self.history.append(row)
        with writing(self.folder / METRICS):
            self._metrics.write(json.dumps(row) + "\n")
            self._metrics.flush()
            self.board.scalars(row)

    def is_checkpoint_due(self, round: int) -> bool:
        if isinstance(self._every, int):
            return round % self._every == 0
        return round == 0 or time.monotonic() >= self._due_at

    def save(self, state: dict[str, Any], model: dict[str, torch.Tensor], began: float) -> None:
        """`began` is when the caller started to gather the tensors, which is part of the cost."""
        with writing(self.folder / METRICS):
            os.fsync(self._metrics.fileno())
        rows = [row for row in self.history if row["round"] <= state["round"]]
        checkpoint.save(self.folder, Checkpoint(state, rows), model)
        self._record["round"] = state["round"]
        self.set_status("running")
        now = time.monotonic()
        self._due_at = now + max(_SHORTEST_INTERVAL_S, (now - began) / _SAVING_SHARE)

    def set_status(self, status: str, message: str | None = None) -> None:
        self._record |= {"status": status, "message": message}
        write_json(self.folder / RECORD, self._record)

    def close(self) -> None:
        for file in (self._metrics, self.board):
            with suppress(OSError):  # A full disk has been reported already.
                file.close()
