"""Turn a classifier's probabilities back into logits, because the loss applies softmax itself."""

from typing import Any

import torch
from torch import Tensor, nn

from fedrun.errors import UsageError


def convert_to_logits(module: nn.Module, ends_in: str) -> None:
    """If the module ends in softmax or sigmoid, add a forward hook that undoes that step."""
    if ends_in not in ("softmax", "sigmoid"):
        return
    if isinstance(module, torch.jit.ScriptModule):
        raise UsageError(f"The model ends in {ends_in}. Remove that step, and return logits.")
    module.register_forward_hook(_log if ends_in == "softmax" else _logit)


def _log(_module: nn.Module, _inputs: Any, outputs: Tensor) -> Tensor:
    return outputs.clamp(min=torch.finfo(outputs.dtype).tiny).log()


def _logit(_module: nn.Module, _inputs: Any, outputs: Tensor) -> Tensor:
    return outputs.logit(torch.finfo(outputs.dtype).eps)
