"""The result that `fedrun.run` returns."""

from dataclasses import dataclass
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
    """A run's folder, status and metrics, with access to its settings and models."""

    folder: Path
    status: str
    metrics: History  # one dict per round, as in metrics.jsonl

    @property
    def exit_status(self) -> int:
        return Diverged.exit_status if self.status == "diverged" else 0

    @property
    def settings(self) -> dict[str, Any]:
        """The settings in use, by dotted key. The dict is empty if the run never started."""
        record = read_record(self.folder)
        return values.used(values.parse(record["settings"])) if record else {}

    def model(self, client: str | int | None = None, best: bool = False) -> "nn.Module":
        """Load the global model, the `best` validation round's, or a client's personal one."""
        from fedrun.data.prepare.scaling import FeatureScaling
        from fedrun.runs.stored_run import StoredRun

        trained = StoredRun(self.folder)
        model = trained.model(None if client is None else str(client), best)
        if scaling := trained.preparation.find(FeatureScaling):  # Callers pass unscaled rows.
            model.register_forward_pre_hook(scaling.scale_inputs)
        return model
