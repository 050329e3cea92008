"""Language modelling, with softmax cross-entropy. Each token counts as one example."""

import torch.nn.functional as F
from torch import Tensor

from fedrun import Task
from fedrun.contracts.tokens import NO_TARGET


class NextToken(Task):
    """Predicts the next token at every position of a row.

    Outputs are logits, [rows, positions, tokens], and targets are token ids, [rows, positions].
    """

    kind = "next_token"

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        logits, tokens = outputs.flatten(0, 1), targets.flatten()
        losses = F.cross_entropy(logits, tokens, ignore_index=NO_TARGET, reduction="none")
        return losses.view(targets.shape).sum(1)

    def gradient(self, outputs: Tensor, targets: Tensor) -> Tensor:
        targets = targets.unsqueeze(2)
        errors = outputs.softmax(2)
        errors.scatter_add_(2, targets.clamp(min=0), errors.new_full(targets.shape, -1))
        return errors.mul_(targets != NO_TARGET)

    def sizes(self, targets: Tensor) -> Tensor:
        return (targets != NO_TARGET).sum(1)

    def row_metrics(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {"accuracy": (outputs.argmax(2) == targets).sum(1)}

    def counts(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        surprise = NextToken.loss(self, outputs, targets)  # A subclass may train on another loss.
        return {"surprise": surprise.double().sum(), "tokens": self.sizes(targets).sum()}

    def metrics(self, counts: dict[str, Tensor]) -> dict[str, float]:
        return {"perplexity": (counts["surprise"] / counts["tokens"]).clamp(max=700).exp().item()}
