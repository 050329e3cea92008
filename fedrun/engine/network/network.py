"""A module as a function of flat weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call

from fedrun.contracts.part import Named
from fedrun.data.examples import FederatedData, Matrix
from fedrun.engine.network.cost import Cost
from fedrun.engine.network.fit import checked_head
from fedrun.engine.network.habits import Habits, observe
from fedrun.engine.network.inputs import Inputs
from fedrun.engine.network.layers import BatchedEmbeddings, guard_batch_norm, key_dropout
from fedrun.engine.network.layout import Layout
from fedrun.errors import UsageError
from fedrun.models.small import Linear

_WIDE = 2**17  # weights from which writing a gradient out costs more than computing it


class Network:
    """A `trusted` module does the same in every call, under `vmap` too, and calls each of its
    dense layers once. Only such a one takes the shortcuts that no trial could vouch for."""

    def __init__(
        self, module: nn.Module, data: FederatedData, precision: str, *, trusted: bool
    ) -> None:
        dtype = torch.float64 if precision == "fp64" else torch.float32
        # Not `to(dtype)`, which would make complex tensors real.
        self.module = module.double() if precision == "fp64" else module.float()
        self.is_trusted = trusted
        self.inputs = Inputs(torch.device("cpu"), dtype, data.images, data.outputs)
        self.is_linear = type(module) is Linear

        rows = data.train.take(np.arange(3) % len(data.train))
        x, self.head = self._fitted(rows.x, data)
        self.dropout = key_dropout(module)
        self.has_batch_norm = guard_batch_norm(module)
        self.layout = Layout(module)
        if not self.layout.size:
            raise UsageError("The model has no trainable parameters.")
        if any(parameter.is_complex() for parameter in self.parameters):
            raise UsageError(
                "The model trains complex parameters, and the flat weights are real. Keep each as "
                "torch.view_as_real gives it, and call torch.view_as_complex in forward."
            )
        self.initial_weights = self.layout.flatten(dict(module.named_parameters()))
        self.initial_buffers = {name: own.clone() for name, own in dense_buffers(module).items()}
        self.decays = self._decay_mask()
        self._homes, self._aliases = _find_tensors(module)

        self.bf16 = False  # The trial step runs on the CPU, which may have to emulate it.
        self.habits = self._observed(x)
        self.cost = self.habits.cost
        self.bf16 = precision == "bf16" and not self.is_linear
        # The latest input and output of each wide dense layer, by its weight's place.
        self.wide_calls: dict[int, tuple[Tensor, Tensor]] = {}
        if trusted and not self.bf16:
            self._watch_wide_layers()

    @property
    def parameters(self) -> list[Tensor]:
        """The trainable ones, in the layout's order."""
        return [parameter for parameter in self.module.parameters() if parameter.requires_grad]

    @property
    def frozen(self) -> Named:
        return {name: own for name, own in self.module.named_parameters() if not own.requires_grad}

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

    def trimmed(self, x: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Without the last positions, where all rows are padding and the module ignores that."""
        tokens = self.inputs.tokens
        if not (tokens and x.is_cpu and getattr(self.module, "ignores_padding", False)):
            return x, targets
        length = used_length(x, tokens.padding)
        return x[..., :length], targets[..., :length] if tokens.per_position else targets

    def settle(self) -> None:
        """Take in whatever the module has replaced and not changed in place."""
        for name, tensor in self._bound.items():
            now = getattr(*self._homes[name])
            if now.data_ptr() != tensor.data_ptr():
                _take_in(name, now, tensor)
                if isinstance(now, nn.Parameter):
                    now.data = tensor
                else:
                    setattr(*self._homes[name], tensor.detach())

    def functional(self, tensors: Named, x: Tensor, key: Tensor) -> Tensor:
        """One client's outputs as a function of its tensors, for `vmap`."""
        given = {alias: tensors[name] for alias, name in self._aliases.items() if name in tensors}
        call = partial(functional_call, self.module, given, tie_weights=False)
        with BatchedEmbeddings() if "embedding" in self.cost.functions else nullcontext():
            outputs = self._outputs(call, x, key)
        for name, tensor in tensors.items():
            if given[name] is not tensor:  # a buffer that the module replaced
                _take_in(name, given[name], tensor)
        return outputs

    @contextmanager
    def head_inputs(self) -> Iterator[list[Tensor]]:
        """A list that receives the last layer's input at each of its calls."""
        seen: list[Tensor] = []

        def keep(_layer: nn.Module, arguments: tuple, keywords: dict) -> None:
            first = [*arguments, *keywords.values()][0]
            seen.append(first.to(self.inputs.dtype))

        with self.module.get_submodule(self.head).register_forward_pre_hook(keep, with_kwargs=True):
            yield seen

    def state_dict(self, weights: Tensor, buffers: Named) -> Named:
        self.bind(self.layout.views(weights) | buffers)
        return {
            name: value.to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name, value in self.module.state_dict().items()
        }

    def bind_copy(self, weights: Tensor, buffers: Named) -> None:
        """For a pass that must leave these alone, whatever the module does to its tensors."""
        copies = {name: buffer.clone() for name, buffer in buffers.items()}
        self.bind(self.layout.views(weights.clone()) | copies)

    def _outputs(self, call: Callable[[Tensor], Tensor], x: Tensor, key: Tensor | int) -> Tensor:
        if self.dropout:
            self.dropout.value, self.dropout.uses = key, 0
        with torch.autocast(x.device.type, torch.bfloat16) if self.bf16 else nullcontext():
            return (
                call(x).reshape(*x.shape[: 1 + self.inputs.per_position], -1).to(self.inputs.dtype)
            )

    def _fitted(self, rows: Matrix, data: FederatedData) -> tuple[Tensor, str]:
        """These rows as the module takes them, and its head. Whole numbers are features, unless
        they can only be ids or the module fails on floats."""
        as_ids = replace(self.inputs, tokens=data.tokens)
        forms = (
            [as_ids] if data.are_ids else [self.inputs, as_ids] if data.tokens else [self.inputs]
        )
        errors = []
        for self.inputs in forms:
            x = self.inputs.features(self.inputs.stored(rows))
            wanted = [*x.shape[: 1 + self.inputs.per_position], data.outputs]
            try:
                return x, checked_head(self.module, x, wanted)
            except UsageError as error:
                errors.append(error)
        embeds = any(
            isinstance(own, nn.Embedding | nn.EmbeddingBag) for own in self.module.modules()
        )
        raise errors[-1 if embeds else 0]

    def _observed(self, x: Tensor) -> Habits:
        def step() -> Tensor:
            self.bind_copy(self.initial_weights, self.initial_buffers)
            return self(x.clone())

        self.module.train()
        habits = observe(self.module, step, self.dropout, Cost(len(x), self.layout.size))
        self.settle()
        if late := dense_buffers(self.module).keys() - self.initial_buffers.keys():
            raise UsageError(
                f"The model makes its buffer {min(late)} while it trains, so the clients would "
                "share it. Give it a first value in __init__."
            )
        if self.dropout and habits.recomputes_dropout:
            self.dropout.in_use = False
        return habits

    def _watch_wide_layers(self) -> None:
        places = {id(parameter): place for place, parameter in enumerate(self.parameters)}

        def keep(place: int, _layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
            self.wide_calls[place] = inputs[0].flatten(0, -2), output

        for layer in self.module.modules():
            if type(layer) is nn.Linear and layer.weight.numel() >= _WIDE:
                layer.register_forward_hook(partial(keep, places[id(layer.weight)]))

    def _decay_mask(self) -> Tensor | None:
        spared: set[str] = getattr(self.module, "no_weight_decay", set)()
        views = self.layout.views(self.initial_weights)
        masks = {name: torch.full_like(view, name not in spared) for name, view in views.items()}
        return self.layout.flatten(masks) if spared else None


def dense_buffers(module: nn.Module) -> Named:
    """Those that may change. A sparse one, such as a graph's edges, is taken to be a constant."""
    constant: set[str] = getattr(module, "constant_buffers", set)()
    buffers = module.named_buffers()
    return {k: v for k, v in buffers if v.layout == torch.strided and k not in constant}


def used_length(ids: Tensor, padding: int | None) -> int:
    if padding is None:
        return ids.shape[-1]
    return int((ids != padding).flatten(0, -2).any(0).cumsum(0).argmax()) + 1


def _take_in(name: str, replacement: Tensor, place: Tensor) -> None:
    narrows = replacement.is_floating_point() and not (
        place.is_floating_point() or place.is_complex()
    )
    if replacement.numel() != place.numel() or narrows:
        raise UsageError(
            f"The model replaces its {name}, {place.dtype}{list(place.shape)}, by "
            f"{replacement.dtype}{list(replacement.shape)}. To be averaged over clients, it must "
            "keep its size and its kind of number."
        )
    place.copy_(replacement.detach().reshape(place.shape))


def _find_tensors(module: nn.Module) -> tuple[dict[str, tuple[nn.Module, str]], dict[str, str]]:
    """For each of a tensor's names: the layer and attribute that hold it, and its first name."""
    first_names: dict[int, str] = {}
    homes, aliases = {}, {}
    for prefix, owner in module.named_modules():
        parameters = owner.named_parameters(recurse=False, remove_duplicate=False)
        buffers = owner.named_buffers(recurse=False, remove_duplicate=False)
        for attribute, tensor in [*parameters, *buffers]:
            name = f"{prefix}.{attribute}".lstrip(".")
            homes[name] = owner, attribute
            aliases[name] = first_names.setdefault(id(tensor), name)
    return homes, aliases
