"""Language modelling, with softmax cross-entropy. Each token counts as one example."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fedrun import Task
from fedrun.contracts.task import Predictions, logits_of
from fedrun.contracts.tokens import NO_TARGET, last_positions


class NextToken(Task):
    """Predicts the next token at every position of a row.

    Outputs are logits, [rows, positions, tokens], and targets are token ids, [rows, positions].
    """

    kind = "next_token"

    def targets(self, labels: Tensor, outputs: int, dtype: torch.dtype) -> Tensor:
        return labels.long().clamp(min=NO_TARGET)  # Many data sets mark padding with -100.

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

    def predict(self, model: Callable[..., Any], inputs: Tensor, data: Any) -> Predictions:
        """Return a conversation's response, or else the likeliest next token and its chance."""
        if length := data.response_length:
            generator: Any = model
            answers = [generator.generate(row[row >= 0], length) for row in inputs]
            return {"prediction": list(map(data.tokenizer.decode_text, answers))}
        positions = last_positions(inputs.numpy(), data.tokens.padding)
        logits = logits_of(model(inputs))[range(len(inputs)), positions]
        probability, ids = logits.double().softmax(1).max(1)
        tokens = [*map(data.tokenizer.decode, ids.tolist())] if data.tokenizer else ids
        return {"prediction": tokens, "probability": probability}

    def exported_outputs(self, outputs: Any) -> dict[str, Tensor]:
        return {"probabilities": logits_of(outputs).softmax(-1)}
