"""Recognise a task's loss as one of the few that the compiled path computes by itself."""

from typing import Any, NamedTuple

from fedrun.engine.network.calls import RESHAPING, Recording, Value

# With these options, a function of `torch.nn.functional` is the plain loss.
_PLAIN_OPTIONS: dict[str, list[Any]] = {
    "reduction": ["mean", "none"],
    "ignore_index": [-100],
    "label_smoothing": [0],
}


class StandardLoss(NamedTuple):
    name: str  # one of the values of `Task.standard_loss`
    factor: float = 1.0


def read_loss(recording: Recording, outputs: int, after_log_softmax: bool) -> StandardLoss | None:
    """Return the loss, if the code is one call of a plain loss on the outputs and the targets."""
    if not recording.calls or recording.result != recording.calls[-1].result:
        return None
    if not all(isinstance(argument, Value) for argument in recording.arguments):
        return None
    *before, call = recording.calls
    names = ["outputs", "targets"]
    origins = {value.source: name for value, name in zip(recording.arguments, names, strict=True)}
    for number, step in enumerate(before):
        old, new = step.args[0], step.result
        is_cast = step.name in ("float", "to") and new.dtype == recording.arguments[0].dtype
        if not (step.name in RESHAPING or is_cast) or new.shape[:1] != old.shape[:1]:
            return None
        origins[number] = origins.get(old.source, "")
    sources = [origins.get(arg.source) if isinstance(arg, Value) else None for arg in call.args]
    is_plain = all(value in _PLAIN_OPTIONS.get(key, [None]) for key, value in call.kwargs.items())
    if sources != names or not is_plain:
        return None

    predicted, wanted = call.args
    has_classes = predicted.shape == (*recording.arguments[1].shape, outputs)
    if call.name == "cross_entropy" or (call.name == "nll_loss" and after_log_softmax):
        return StandardLoss("cross_entropy") if has_classes else None
    if predicted.shape != wanted.shape:  # PyTorch would broadcast them.
        return None
    if call.name == "mse_loss":
        return StandardLoss("squared_error", 2 / outputs)
    is_binary = call.name == "binary_cross_entropy_with_logits"
    return StandardLoss("binary_cross_entropy") if is_binary else None
