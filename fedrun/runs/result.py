"""What a run gives back to Python."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedrun.config import values
from fedrun.errors import Diverged
from fedrun.runs.folder import read_record
from fedrun.support.tags import History

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class Result:
    folder: Path
    status: str
    metrics: History  # one dict per round, as in metrics.jsonl

    @property
    def exit_status(self) -> int:
        return Diverged.exit_status if self.status == "diverged" else 0

    @property
    def settings(self) -> dict[str, Any]:
        """Those in use, by dotted key; none if the run never started."""
        record = read_record(self.folder)
        return values.used(values.parse(record["settings"])) if record else {}

    def model(self, client: str | int | None = None, best: bool = False) -> "nn.Module":
        """The global model, the best validation round's, or a client's own, ready to evaluate."""
        from fedrun.data.prepare.scaling import scale_inputs
        from fedrun.runs.stored_run import StoredRun

        trained = StoredRun(self.folder)
        model = trained.model(None if client is None else str(client), best)
        if learnt := trained.preparation.get("feature_scale"):  # Callers give it unscaled rows.
            model.register_forward_pre_hook(partial(scale_inputs, learnt))
        return model
