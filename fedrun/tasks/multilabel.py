"""Multi-label classification."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fedrun import Task
from fedrun.contracts.task import Predictions, logits_of
from fedrun.support.private_torch import is_under_vmap
from fedrun.tasks.scores import f1, probability_columns


class Multilabel(Task):
    """Predicts any number of labels per row, with sigmoid cross-entropy averaged over labels."""

    kind = "multilabel"
    main_metric = "macro_f1"
    standard_loss = "binary_cross_entropy"

    def targets(self, labels: Tensor, outputs: int, dtype: torch.dtype) -> Tensor:
        return labels.reshape(len(labels), outputs).to(dtype)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        limit = torch.finfo(outputs.dtype).max  # A logit of ±∞ would give NaN.
        outputs = outputs.clamp(-limit, limit)
        if outputs.requires_grad or is_under_vmap(outputs):
            return F.binary_cross_entropy_with_logits(outputs, targets, reduction="none").mean(-1)
        # This gives the same loss five times as fast, but its derivative at 0 is wrong.
        wrong_side = outputs.relu().addcmul_(outputs, targets, value=-1)
        return wrong_side.sub_(outputs.abs().sigmoid_().log_()).mean(-1)

    def gradient(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return outputs.sigmoid().sub_(targets).div_(outputs.shape[-1])

    def counts(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        labels = outputs.shape[-1]
        predicted = (outputs > 0).to(targets.dtype)
        top = outputs.topk(min(5, labels)).indices
        top_is_true = targets.gather(1, top)
        return {
            "actual": targets.sum(0),
            "predicted": predicted.sum(0),
            "hits": (predicted * targets).sum(0),
            "top1_predicted": top[:, 0].bincount(minlength=labels),
            "top1_hits": top[:, 0][top_is_true[:, 0] > 0].bincount(minlength=labels),
            "top5_hits": top_is_true.sum(),
        }

    def metrics(self, counts: dict[str, Tensor]) -> dict[str, float]:
        hits, predicted, actual = counts["hits"], counts["predicted"], counts["actual"]
        scores = {
            "macro_f1": f1(hits, predicted, actual).mean(),
            "micro_f1": f1(hits.sum(), predicted.sum(), actual.sum()),
            "precision": hits.sum() / predicted.sum().clamp(min=1),
            "recall_at_5": counts["top5_hits"] / actual.sum().clamp(min=1),
            "macro_f1_top1": f1(counts["top1_hits"], counts["top1_predicted"], actual).mean(),
        }
        return {name: score.item() for name, score in scores.items()}

    def predict(self, model: Callable[..., Any], inputs: Any, data: Any) -> Predictions:
        logits = logits_of(model(inputs)).double().reshape(-1, len(data.labels))
        chosen = [
            "|".join(str(data.labels[tag]) for tag in np.flatnonzero(row > 0)) for row in logits
        ]
        return {"prediction": chosen} | probability_columns(data.labels, logits.sigmoid())

    def exported_outputs(self, outputs: Any) -> dict[str, Tensor]:
        return {"probabilities": logits_of(outputs).sigmoid()}
