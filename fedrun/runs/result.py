"""The result that `fedrun.run` returns."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedrun.config import values
from fedrun.errors import Diverged
from fedrun.runs.folder import read_record
from fedrun.support.tags import History

if TYPE_CHECKING:
    from torch import Tensor, nn

    from fedrun.runs.stored_run import StoredRun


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
        from fedrun.runs.stored_run import StoredRun

        trained = StoredRun(self.folder)
        model = trained.model(None if client is None else str(client), best)
        _take_unscaled_rows(model, trained)
        return model

    def posterior(self, samples: int = 100) -> "Callable[..., Tensor]":
        """Return a function of the model's inputs that gives outputs for each posterior draw."""
        from fedrun.runs.spread import PosteriorPredictor
        from fedrun.runs.stored_run import StoredRun

        trained = StoredRun(self.folder)
        ensemble = PosteriorPredictor(trained, samples).ensemble
        _take_unscaled_rows(ensemble.module, trained)
        return ensemble


def _take_unscaled_rows(model: "nn.Module", trained: "StoredRun") -> None:
    from fedrun.data.prepare.scaling import FeatureScaling

    if scaling := trained.preparation.find(FeatureScaling):
        model.register_forward_pre_hook(scaling.scale_inputs)
