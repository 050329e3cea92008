"""FedNTD: Lee et al., Preservation of the Global Knowledge by Not-True Distillation in Federated
Learning, NeurIPS 2022.
"""

from dataclasses import dataclass

from torch import Tensor

from fedrun import Algorithm, Batch, Clients, Setup, Update
from fedrun.algorithms.requirements import require_classes

_RULED_OUT = -1e9  # a logit with the probability 0; −∞ would make the gradient NaN


@dataclass
class FedNTD(Algorithm):
    """Keeps what the global model knows about the classes other than a row's true one.

    The loss gains βτ²·KL(p^θ ‖ p). p is the client's softmax over those classes at the temperature
    τ, and p^θ is the global model's.
    """

    beta: float
    temperature: float

    hooks_keep_nothing = True

    def set_up(self, setup: Setup) -> list[str]:
        require_classes(setup, "FedNTD")
        if setup.classes == 2:
            return ["With two classes, only one is not true, so FedNTD is FedAvg here."]
        return []

    def client_update(self, clients: Clients) -> Update:
        w = clients.train(loss=self.distilling_loss, references={"global": clients.start})
        return {"delta": clients.start - w}

    def distilling_loss(self, batch: Batch) -> Tensor:
        is_true = batch.one_hot > 0

        def not_true(logits: Tensor) -> Tensor:
            scaled = (logits / self.temperature).clamp(min=_RULED_OUT)
            return scaled.masked_fill(is_true, _RULED_OUT).log_softmax(1)

        student, teacher = not_true(batch.outputs), not_true(batch.references["global"].outputs)
        divergence = (teacher.exp() * (teacher - student)).sum(1)
        return batch.loss() + self.beta * self.temperature**2 * divergence
