"""FedLC: Zhang et al., Federated Learning with Label Distribution Skew via Logits Calibration,
ICML 2022.
"""

from dataclasses import dataclass

from torch import Tensor

from fedrun import Algorithm, Batch, Clients, Setup, Update
from fedrun.algorithms.requirements import require_classes


@dataclass
class FedLC(Algorithm):
    """Trains on the logits z − τ·n^(−1/4), where n holds the client's own counts of the classes."""

    tau: float

    hooks_keep_nothing = True

    def set_up(self, setup: Setup) -> None:
        require_classes(setup, "FedLC")

    def client_update(self, clients: Clients) -> Update:
        return {"delta": clients.start - clients.train(loss=self.calibrated_loss)}

    def calibrated_loss(self, batch: Batch) -> Tensor:
        counts = batch.label_counts.clamp(min=1e-8)  # for the classes that the client lacks
        return batch.loss(batch.outputs - self.tau * counts**-0.25)
