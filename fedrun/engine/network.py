"""A module as a function of flat weights, with what one example costs it."""

import math
import traceback
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.overrides import TorchFunctionMode

from fedrun.data.examples import FederatedData
from fedrun.engine.inputs import Inputs
from fedrun.engine.layers import guard_batch_norm, key_dropout
from fedrun.engine.layout import Layout
from fedrun.engine.state import Named, State
from fedrun.errors import UsageError
from fedrun.models.small import Linear


class Network:
    def __init__(self, module: nn.Module, data: FederatedData, precision: str) -> None:
        dtype = torch.float64 if precision == "fp64" else torch.float32
        self.module = module.to(dtype)
        self.inputs = Inputs(torch.device("cpu"), dtype, data.images, data.outputs)
        self.is_linear = type(module) is Linear
        self.bf16 = False  # The trial below runs on the CPU, which may have to emulate it.

        rows = data.train.take(np.arange(3) % len(data.train))
        x = self.inputs.features(self.inputs.stored(rows.x))
        self._check_fit(x)
        self.dropout = key_dropout(module)
        self.has_batch_norm = guard_batch_norm(module)
        self.layout = Layout(module)
        if not self.layout.size:
            raise UsageError("The model has no trainable parameters.")
        self.initial = State(
            0,
            self.layout.flatten(dict(module.named_parameters())),
            {name: buffer.clone() for name, buffer in module.named_buffers()},
        )

        self.cost = Cost(len(x))
        self.decays = self._measure(x)
        self.bf16 = precision == "bf16" and not self.is_linear

    def move_to(self, device: torch.device) -> None:
        self.module.to(device)
        self.inputs = replace(self.inputs, device=device)
        self.decays = None if self.decays is None else self.decays.to(device)

    def __call__(self, tensors: Named, x: Tensor, key: Tensor | int = 0) -> Tensor:
        """The outputs for one client's batch, given its parameters and buffers."""
        if self.dropout:
            self.dropout.value, self.dropout.uses = key, 0
        bound = dict(tensors)
        with ExitStack() as stack:
            if self.bf16:
                stack.enter_context(torch.autocast(x.device.type, torch.bfloat16))
            outputs = functional_call(self.module, bound, (x,))
        for name, value in bound.items():
            if value is not tensors[name]:  # a buffer that the module replaced
                tensors[name].copy_(value.detach())
        return outputs.reshape(len(x), -1).to(self.inputs.dtype)

    def state_dict(self, state: State) -> Named:
        own = dict(self.module.named_parameters()) | dict(self.module.named_buffers())
        for name, value in (self.layout.views(state.weights) | state.buffers).items():
            own[name].data.copy_(value)
        return {
            name: value.to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name, value in self.module.state_dict().items()
        }

    def _check_fit(self, x: Tensor) -> None:
        wanted = [len(x), self.inputs.outputs]
        problem = f"The model does not fit the data: a batch of the shape {list(x.shape)}"
        advice = "Give it the arguments input_shape and outputs, which fedrun fills in."
        try:
            with torch.no_grad():
                outputs = self.module.eval()(x.clone())
        except (RuntimeError, ValueError) as error:
            theirs = Path(torch.__file__).parent
            frames = traceback.extract_tb(error.__traceback__)
            last = [f for f in frames if not Path(f.filename).is_relative_to(theirs)][-1]
            raise UsageError(
                f"{problem} fails in {last.filename}, line {last.lineno}: {error}\n{advice}"
            ) from None
        shape = list(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
        if wanted not in (shape, [*shape, 1]):
            raise UsageError(f"{problem} gives {shape}, and the labels need {wanted}.\n{advice}")

    def _measure(self, x: Tensor) -> Tensor | None:
        """Take one trial step. Returns a mask of the weights that decay, unless all of them do."""
        leaves = {
            name: view.detach().requires_grad_()
            for name, view in self.layout.views(self.initial.weights).items()
        }
        buffers = {name: buffer.clone() for name, buffer in self.initial.buffers.items()}
        self.module.train()
        with self.cost:
            total = self(leaves | buffers, x).sum()
        self.cost.flops = max(self.cost.flops, 6.0 * self.layout.size)
        gradients = torch.autograd.grad(total, list(leaves.values()), allow_unused=True)
        # As in torch.optim.SGD, a tensor that gets no gradient does not decay.
        spared = {
            name for name, gradient in zip(leaves, gradients, strict=True) if gradient is None
        }
        spared |= set(getattr(self.module, "no_weight_decay", set)())
        masks = {name: torch.full_like(leaf, name not in spared) for name, leaf in leaves.items()}
        return self.layout.flatten(masks) if spared else None


class Cost(TorchFunctionMode):
    """Adds up what the operations of a forward pass cost for each example."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self._rows = rows
        self.flops = 0.0  # of a training step: products only, forward and backward
        self.activations = self.widest = 0  # values made by all operations, and by the largest

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if not isinstance(result, Tensor) or not result.requires_grad:
            return result
        values, name = result.numel() // self._rows, getattr(function, "__name__", "")
        if len(args) > 1 and name.startswith(("linear", "conv")):
            self.flops += 6 * values * math.prod(args[1].shape[1:])
        elif args and name.strip("_") in ("matmul", "mm", "bmm"):
            self.flops += 6 * values * args[0].shape[-1]
        elif result._base is not None or any(result is given for given in args):
            return result  # a view, or a change in place
        self.activations += values
        self.widest = max(self.widest, values)
        return result
