"""Run a PyTorch module on flat weights, for one client or for many under `vmap`."""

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
from fedrun.engine.network.inputs import Inputs
from fedrun.engine.network.layers import BatchedEmbeddings, guard_batch_norm, use_keyed_dropout
from fedrun.engine.network.layout import Layout
from fedrun.engine.network.probe import Behaviour, Cost, check_and_find_head, observe_step
from fedrun.errors import UsageError
from fedrun.models.small import Linear

# For a dense layer with this many weights, storing the gradient costs more than computing it.
_WIDE_LAYER_WEIGHTS = 2**17


class Network:
    """Holds a module, the layout of its flat weights, and what a trial step showed about it.

    A `trusted` module runs the same operations in every call, even under `vmap`, and calls each
    dense layer once. A trial cannot prove that, so only trusted modules get some optimisations.
    """

    def __init__(
        self, module: nn.Module, data: FederatedData, precision: str, *, trusted: bool
    ) -> None:
        dtype = torch.float64 if precision == "fp64" else torch.float32
        # `module.to(dtype)` would make complex tensors real.
        self.module = module.double() if precision == "fp64" else module.float()
        self.is_trusted = trusted
        self.inputs = Inputs(torch.device("cpu"), dtype, data.images, data.outputs)
        self.is_linear = type(module) is Linear

        examples = data.train.take(np.arange(3) % len(data.train))
        x, self.head = self._choose_input_type(examples.x, data)
        self.dropout = use_keyed_dropout(module)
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
        self.initial_buffers = {name: b.clone() for name, b in mutable_buffers(module).items()}
        self.decay_mask = self._decay_mask()
        self._owners, self._aliases = _locate_tensors(module)

        self.bf16 = False  # The trial step runs on the CPU, which may have to emulate bf16.
        self.cost = Cost(len(x), self.layout.size)
        self.behaviour = self._run_trial_step(x)
        self.bf16 = precision == "bf16" and not self.is_linear
        # The latest input and output of each wide dense layer, by its index in `parameters`.
        self.wide_calls: dict[int, tuple[Tensor, Tensor]] = {}
        if trusted and not self.bf16:
            self._watch_wide_layers()

    @property
    def parameters(self) -> list[Tensor]:
        return [parameter for parameter in self.module.parameters() if parameter.requires_grad]

    @property
    def frozen(self) -> Named:
        return {name: p for name, p in self.module.named_parameters() if not p.requires_grad}

    def move_to(self, device: torch.device) -> None:
        self.module.to(device)
        self.inputs = replace(self.inputs, device=device)
        self.decay_mask = None if self.decay_mask is None else self.decay_mask.to(device)

    def bind(self, tensors: Named) -> None:
        """Make the module's parameters and buffers use the memory of the given tensors.

        Some CUDA kernels crash on an unaligned tensor, so a copy is used until `sync_replaced`.
        """
        self._bound = tensors
        for name, tensor in tensors.items():
            is_unaligned = tensor.is_cuda and tensor.ndim > 0 and tensor.data_ptr() % 16 != 0
            getattr(*self._owners[name]).data = tensor.clone() if is_unaligned else tensor

    def __call__(self, x: Tensor, key: Tensor | int = 0) -> Tensor:
        """Run the module on the tensors of the last `bind`. `key` seeds the dropout masks."""
        return self._outputs(self.module, x, key)

    def trim_padding(self, x: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """On the CPU, drop trailing columns that hold only padding, if the module ignores them."""
        tokens = self.inputs.tokens
        if not (tokens and x.is_cpu and getattr(self.module, "ignores_padding", False)):
            return x, targets
        length = unpadded_length(x, tokens.padding)
        return x[..., :length], targets[..., :length] if tokens.per_position else targets

    def sync_replaced(self) -> None:
        """Copy each tensor that the module has replaced back into the memory given to `bind`."""
        for name, tensor in self._bound.items():
            current = getattr(*self._owners[name])
            if current.data_ptr() != tensor.data_ptr():
                _copy_back(name, current, tensor)
                if isinstance(current, nn.Parameter):
                    current.data = tensor
                else:
                    setattr(*self._owners[name], tensor.detach())

    def functional(self, tensors: Named, x: Tensor, key: Tensor) -> Tensor:
        """Return one client's outputs as a function of its parameters and buffers, for `vmap`."""
        state = {alias: tensors[name] for alias, name in self._aliases.items() if name in tensors}
        call = partial(functional_call, self.module, state, tie_weights=False)
        with BatchedEmbeddings() if "embedding" in self.cost.functions else nullcontext():
            outputs = self._outputs(call, x, key)
        for name, tensor in tensors.items():
            if state[name] is not tensor:  # The module has replaced this buffer.
                _copy_back(name, state[name], tensor)
        return outputs

    @contextmanager
    def head_inputs(self) -> Iterator[list[Tensor]]:
        """Yield a list that receives the last layer's input at each call of that layer."""
        recorded: list[Tensor] = []

        def hook(_layer: nn.Module, args: tuple, kwargs: dict) -> None:
            recorded.append([*args, *kwargs.values()][0].to(self.inputs.dtype))

        with self.module.get_submodule(self.head).register_forward_pre_hook(hook, with_kwargs=True):
            yield recorded

    def state_dict(self, weights: Tensor, buffers: Named) -> Named:
        self.bind(self.layout.views(weights) | buffers)
        return {
            name: value.to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name, value in self.module.state_dict().items()
        }

    def bind_copy(self, weights: Tensor, buffers: Named) -> None:
        """Bind copies of the weights and buffers, so the module cannot change the originals."""
        copies = {name: buffer.clone() for name, buffer in buffers.items()}
        self.bind(self.layout.views(weights.clone()) | copies)

    def _outputs(self, call: Callable[[Tensor], Tensor], x: Tensor, key: Tensor | int) -> Tensor:
        if self.dropout:
            self.dropout.value, self.dropout.uses = key, 0
        with torch.autocast(x.device.type, torch.bfloat16) if self.bf16 else nullcontext():
            leading_shape = x.shape[:2] if self.inputs.per_position else x.shape[:1]
            return call(x).reshape(*leading_shape, -1).to(self.inputs.dtype)

    def _choose_input_type(self, rows: Matrix, data: FederatedData) -> tuple[Tensor, str]:
        """Set `self.inputs`, and return the rows as a batch and the name of the last layer.

        Integers are features, unless they can only be token ids or the module fails on floats.
        """
        candidates = [] if data.are_token_ids else [self.inputs]
        if data.are_token_ids or data.tokens:
            candidates.append(replace(self.inputs, tokens=data.tokens))
        errors = []
        for inputs in candidates:
            self.inputs = inputs
            x = inputs.features(inputs.upload_rows(rows))
            leading_shape = x.shape[:2] if inputs.per_position else x.shape[:1]
            try:
                return x, check_and_find_head(self.module, x, [*leading_shape, data.outputs])
            except UsageError as error:
                errors.append(error)
        if any(isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in self.module.modules()):
            raise errors[-1]  # This module is meant to take ids.
        raise errors[0]

    def _run_trial_step(self, x: Tensor) -> Behaviour:
        def forward() -> Tensor:
            self.bind_copy(self.initial_weights, self.initial_buffers)
            return self(x.clone())

        self.module.train()
        behaviour = observe_step(self.module, forward, self.dropout, self.cost)
        self.sync_replaced()
        if new_buffers := mutable_buffers(self.module).keys() - self.initial_buffers.keys():
            raise UsageError(
                f"The model makes its buffer {min(new_buffers)} while it trains, so the clients "
                "would share it. Give it a first value in __init__."
            )
        if self.dropout and behaviour.recomputes_dropout:
            self.dropout.enabled = False
        return behaviour

    def _watch_wide_layers(self) -> None:
        indices = {id(parameter): index for index, parameter in enumerate(self.parameters)}

        def record(index: int, _layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
            self.wide_calls[index] = inputs[0].flatten(0, -2), output

        for layer in self.module.modules():
            if type(layer) is nn.Linear and layer.weight.numel() >= _WIDE_LAYER_WEIGHTS:
                layer.register_forward_hook(partial(record, indices[id(layer.weight)]))

    def _decay_mask(self) -> Tensor | None:
        """Return a flat mask of the weights that get weight decay, or None if all of them do."""
        exempt: set[str] = getattr(self.module, "no_weight_decay", set)()
        views = self.layout.views(self.initial_weights)
        masks = {name: torch.full_like(view, name not in exempt) for name, view in views.items()}
        return self.layout.flatten(masks) if exempt else None


def mutable_buffers(module: nn.Module) -> Named:
    """Return the buffers that may change. Sparse ones, like a graph's edges, count as constant."""
    constant: set[str] = getattr(module, "constant_buffers", set)()
    buffers = module.named_buffers()
    return {k: v for k, v in buffers if v.layout == torch.strided and k not in constant}


def unpadded_length(ids: Tensor, padding: int | None) -> int:
    if padding is None:
        return ids.shape[-1]
    return int((ids != padding).flatten(0, -2).any(0).cumsum(0).argmax()) + 1


def _copy_back(name: str, replacement: Tensor, target: Tensor) -> None:
    is_integer = not (target.is_floating_point() or target.is_complex())
    if replacement.numel() != target.numel() or (is_integer and replacement.is_floating_point()):
        raise UsageError(
            f"The model replaces its {name}, {target.dtype}{list(target.shape)}, by "
            f"{replacement.dtype}{list(replacement.shape)}. To be averaged over clients, it must "
            "keep its size and its kind of number."
        )
    target.copy_(replacement.detach().reshape(target.shape))


def _locate_tensors(module: nn.Module) -> tuple[dict[str, tuple[nn.Module, str]], dict[str, str]]:
    """Map each tensor name to its (layer, attribute), and to the first name of the same tensor."""
    first_names: dict[int, str] = {}
    owners, aliases = {}, {}
    for prefix, layer in module.named_modules():
        parameters = layer.named_parameters(recurse=False, remove_duplicate=False)
        buffers = layer.named_buffers(recurse=False, remove_duplicate=False)
        for attribute, tensor in [*parameters, *buffers]:
            name = f"{prefix}.{attribute}".lstrip(".")
            owners[name] = layer, attribute
            aliases[name] = first_names.setdefault(id(tensor), name)
    return owners, aliases
