"""Run a module on one batch, to check that its inputs and outputs match the data."""

import traceback
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fedrun.errors import UsageError

_ADVICE = "Give it the arguments input_shape and outputs, which fedrun fills in."
_ADVICE_FOR_IDS = "The arguments outputs and token_spec, if the model has them, give the sizes."


def check_and_find_head(module: nn.Module, x: Tensor, expected_shape: list[int]) -> str:
    """Check the outputs for `x`, and return the name of the last called layer with a matrix."""
    called = [""]

    def record_call(name: str, _layer: nn.Module, _inputs: tuple) -> None:
        called.append(name)

    with ExitStack() as hooks:
        for name, layer in module.named_modules():
            # A lazy layer's parameters have no axes until it has been called.
            has_matrix = any(is_lazy(p) or p.ndim > 1 for p in layer.parameters(recurse=False))
            if has_matrix and not isinstance(layer, torch.jit.ScriptModule):  # It takes no hooks.
                hooks.enter_context(layer.register_forward_pre_hook(partial(record_call, name)))
        _check_outputs(module, x, expected_shape)
    return called[-1]


def _check_outputs(module: nn.Module, x: Tensor, expected: list[int]) -> None:
    problem = f"The model does not fit the data: a batch of the shape {list(x.shape)}"
    advice = _ADVICE if x.is_floating_point() else f"It holds token ids. {_ADVICE_FOR_IDS}"
    try:
        with torch.no_grad():
            outputs = module.eval()(x.clone())
    except (RuntimeError, ValueError, IndexError) as error:
        torch_dir = Path(torch.__file__).parent
        frames = traceback.extract_tb(error.__traceback__)
        last = [frame for frame in frames if not Path(frame.filename).is_relative_to(torch_dir)][-1]
        raise UsageError(
            f"{problem} fails in {last.filename}, line {last.lineno}: {error}\n{advice}"
        ) from None
    shape = list(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
    if expected not in (shape, [*shape, 1]):
        raise UsageError(f"{problem} gives {shape}, and the labels need {expected}.\n{advice}")
