"""FedDF: Lin et al., Ensemble Distillation for Robust Model Fusion in Federated Learning,
NeurIPS 2020.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedrun import Algorithm, Batch, ClientSettings, Server, Settings, Setup, UsageError
from fedrun.algorithms.requirements import refuse_running_statistics, require_classes


@dataclass
class FedDF(Algorithm):
    """Starts from FedAvg's result, and teaches it the mean of the clients' logits.

    The server minimises KL(softmax(mean logits) ‖ softmax(z)) with Adam, on its own rows and
    without their labels.
    """

    distill_epochs: int
    distill_lr: float
    distill_batch_size: int

    gathers_updates = True

    def set_up(self, setup: Setup) -> None:
        require_classes(setup, "FedDF")
        refuse_running_statistics(setup, "FedDF")
        if not setup.has_server_rows:
            raise UsageError("FedDF distils on the server's rows.", {"data.server_fraction": 0.05})

    def server_gradient(self, mean: dict[str, Tensor], server: Server) -> Tensor:
        adam = ClientSettings("adamw", self.distill_lr, batch_size=self.distill_batch_size)
        student = server.as_client(adam)
        student.restart(server.start - mean["delta"])
        deltas = zip(server.ids, server.updates["delta"], strict=True)
        teachers = {str(client): server.start - delta for client, delta in deltas}
        [weights] = student.train(self.distill_epochs, loss=_divergence, references=teachers)
        return server.start - weights

    def memory_needed(self, settings: Settings, start: Tensor, cohort: int) -> dict[str, float]:
        return {f"{cohort:,} teachers (see cohort)": cohort * start.nbytes}


def _divergence(batch: Batch) -> Tensor:
    logits = torch.stack([teacher.outputs for teacher in batch.references.values()]).mean(0)
    # The floor keeps the loss finite where a logit is −∞.
    teacher, student = (z.clamp(min=-1e9).log_softmax(1) for z in (logits, batch.outputs))
    return (teacher.exp() * (teacher - student)).sum(1)
