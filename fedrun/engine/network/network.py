"""A module as a function of flat weights, with what one example costs it."""

import math
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.overrides import TorchFunctionMode

from fedrun.data.examples import FederatedData
from fedrun.engine.network.inputs import Inputs
from fedrun.engine.network.layers import guard_batch_norm, key_dropout
from fedrun.engine.network.layout import Layout
from fedrun.engine.state import Named, State
from fedrun.errors import UsageError
from fedrun.models.small import Linear

_WIDE = 2**17  # weights from which writing a gradient out costs more than computing it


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
        self.decays = self._decay_mask()
        self._find_tensors()
        self._measure(x)
        self.bf16 = precision == "bf16" and not self.is_linear
        # The latest input and output of each wide dense layer, by its weight's place.
        self.wide_calls: dict[int, tuple[Tensor, Tensor]] = {}

    def watch_wide_layers(self) -> None:
        """Only for a module whose dense layers are each called once, and own their weights."""
        places = {id(parameter): place for place, parameter in enumerate(self.parameters)}

        def keep(place: int, _layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
            self.wide_calls[place] = inputs[0], output

        for layer in self.module.modules():
            if type(layer) is nn.Linear and layer.weight.numel() >= _WIDE and not self.bf16:
                layer.register_forward_hook(partial(keep, places[id(layer.weight)]))

    @property
    def parameters(self) -> list[Tensor]:
        """The trainable ones, in the layout's order."""
        return [parameter for parameter in self.module.parameters() if parameter.requires_grad]

    def move_to(self, device: torch.device) -> None:
        self.module.to(device)
        self.inputs = replace(self.inputs, device=device)
        self.decays = None if self.decays is None else self.decays.to(device)

    def bind(self, tensors: Named) -> None:
        """Make these the memory of the module's own parameters and buffers.

        Some CUDA kernels crash on a tensor that is not aligned, so it is a copy until `settle`.
        """
        self._bound = tensors
        for name, tensor in tensors.items():
            is_usable = not (tensor.is_cuda and tensor.ndim and tensor.data_ptr() % 16)
            getattr(*self._homes[name]).data = tensor if is_usable else tensor.clone()

    def __call__(self, x: Tensor, key: Tensor | int = 0) -> Tensor:
        """The bound module's outputs, exactly as plain PyTorch would run it."""
        return self._outputs(self.module, x, key)

    def settle(self) -> None:
        """Take in whatever the module has replaced and not changed in place."""
        for name, tensor in self._bound.items():
            now = getattr(*self._homes[name])
            if now.data_ptr() != tensor.data_ptr():
                tensor.copy_(now.detach())
                if isinstance(now, nn.Parameter):
                    now.data = tensor
                else:
                    setattr(*self._homes[name], tensor.detach())

    def functional(self, tensors: Named, x: Tensor, key: Tensor) -> Tensor:
        """One client's outputs as a function of its tensors, for `vmap`."""
        given = {alias: tensors[name] for alias, name in self._aliases.items() if name in tensors}
        call = partial(functional_call, self.module, given, tie_weights=False)
        outputs = self._outputs(call, x, key)
        for name, tensor in tensors.items():
            if given[name] is not tensor:  # a buffer that the module replaced
                tensor.copy_(given[name].detach())
        return outputs

    def state_dict(self, state: State) -> Named:
        self.bind(self.layout.views(state.weights) | state.buffers)
        return {
            name: value.to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name, value in self.module.state_dict().items()
        }

    def bind_copy(self, state: State) -> None:
        """For a pass that must leave the state alone, whatever the module does to its tensors."""
        buffers = {name: buffer.clone() for name, buffer in state.buffers.items()}
        self.bind(self.layout.views(state.weights.clone()) | buffers)

    def _outputs(self, call: Callable[[Tensor], Tensor], x: Tensor, key: Tensor | int) -> Tensor:
        if self.dropout:
            self.dropout.value, self.dropout.uses = key, 0
        with torch.autocast(x.device.type, torch.bfloat16) if self.bf16 else nullcontext():
            return call(x).reshape(len(x), -1).to(self.inputs.dtype)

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

    def _measure(self, x: Tensor) -> None:
        """Take one trial step."""
        self.bind_copy(self.initial)
        self.module.train()
        with self.cost:
            total = self(x).sum()
        self.cost.flops = max(self.cost.flops, 6.0 * self.layout.size)
        uses = self.dropout and self.dropout.uses
        gradients = torch.autograd.grad(total, self.parameters, allow_unused=True)
        self.has_unused = any(gradient is None for gradient in gradients)
        self.settle()
        if self.dropout and self.dropout.uses != uses:
            # The backward pass ran dropout again, and only torch's generator can repeat a mask.
            self.dropout.in_use = False

    def _find_tensors(self) -> None:
        """Where each tensor hangs in the module. A tied one hangs in several places."""
        first_name: dict[int, str] = {}
        self._homes: dict[str, tuple[nn.Module, str]] = {}
        self._aliases: dict[str, str] = {}
        for prefix, owner in self.module.named_modules():
            for attribute, tensor in (owner._parameters | owner._buffers).items():
                if tensor is not None:
                    name = f"{prefix}.{attribute}".lstrip(".")
                    self._homes[name] = owner, attribute
                    self._aliases[name] = first_name.setdefault(id(tensor), name)

    def _decay_mask(self) -> Tensor | None:
        spared: set[str] = getattr(self.module, "no_weight_decay", set)()
        views = self.layout.views(self.initial.weights)
        masks = {name: torch.full_like(view, name not in spared) for name, view in views.items()}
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
