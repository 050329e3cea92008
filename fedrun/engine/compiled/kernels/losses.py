"""The losses of one example. Each writes `weight` times its gradient, and returns the loss."""

import math

from fedrun.engine.compiled.kernels.tiles import Address, kernel


@kernel
def cross_entropy(
    logits: Address, targets: Address, errors: Address, size: int, weight: float
) -> float:
    largest, total, loss = logits[0], 0.0, 0.0
    for at in range(size):
        largest = max(largest, logits[at])
    for at in range(size):
        errors[at] = math.exp(logits[at] - largest)
        total += errors[at]
    log_total, share = largest + math.log(total), 1 / total
    for at in range(size):
        errors[at] = weight * (errors[at] * share - targets[at])
        loss += targets[at] * (log_total - logits[at])
    return loss


@kernel
def binary_cross_entropy(
    logits: Address, targets: Address, errors: Address, size: int, weight: float
) -> float:
    """Return the sigmoid cross-entropy, averaged over the outputs."""
    loss = 0.0
    for at in range(size):
        logit = logits[at]
        odds = math.exp(-abs(logit))  # those of the less likely label, which cannot overflow
        probability = (1 if logit > 0 else odds) / (1 + odds)
        errors[at] = weight * (probability - targets[at]) / size
        loss += max(logit, 0) - logit * targets[at] + math.log1p(odds)
    return loss / size


@kernel
def squared_error(
    outputs: Address, targets: Address, errors: Address, size: int, weight: float
) -> float:
    """Return half of the sum of the squared differences between outputs and targets."""
    loss = 0.0
    for at in range(size):
        difference = outputs[at] - targets[at]
        errors[at] = weight * difference
        loss += difference * difference / 2
    return loss
