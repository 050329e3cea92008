"""Run a PyTorch module on flat weights, for one client or for many under `vmap`."""

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from copy import copy
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.func import functional_call

from fedrun.contracts.layout import Layout
from fedrun.contracts.part import Named
from fedrun.contracts.task import Task, logits_of
from fedrun.data.examples import Examples
from fedrun.data.federated import FederatedData
from fedrun.engine.network.derivatives import linearize
from fedrun.engine.network.fit import Fit, explain_misfit, fit_module
from fedrun.engine.network.inputs import Inputs
from fedrun.engine.network.layers import BatchedEmbeddings, guard_batch_norm, use_keyed_dropout
from fedrun.engine.network.probe import Behaviour, Cost, observe_step
from fedrun.engine.network.rewriting import FastConvolutions
from fedrun.engine.network.wide_layers import WideLayers
from fedrun.errors import UsageError
from fedrun.models.small import Linear
from fedrun.support import trees
from fedrun.support.trees import Tree

_LENGTH_STEP = 16  # On a GPU, a batch of texts is cut to a multiple of so many tokens.


class Network:
    """Holds a module, the layout of its flat weights, and what a trial step showed about it.

    A `trusted` module runs the same operations in every call, even under `vmap`, and calls each
    dense layer once. Other modules get the optimisations that need this only if a `Trace` shows it.
    """

    def __init__(
        self, module: nn.Module, data: FederatedData, task: Task, precision: str, *, trusted: bool
    ) -> None:
        dtype = torch.float64 if precision == "fp64" else torch.float32
        # `module.to(dtype)` would make complex tensors real.
        self.module = module.double() if precision == "fp64" else module.float()
        self.is_trusted = trusted
        self._linearized_at: Named | None = None
        self.inputs = Inputs(torch.device("cpu"), dtype, data.images, data.outputs)
        self.is_built_in_linear = type(module) is Linear  # Some defaults are for it alone.

        self._task = task
        task.to(self.inputs.device, dtype)
        examples = data.sample(3)
        self.head, self.call, self.output_format = self._fit_to_data(examples, data)
        self.inputs = replace(self.inputs, outputs=self.output_format.count or data.outputs)
        x, labels = self.inputs.load(examples)
        targets = trees.tensors_in(self.targets(labels))
        self.target_values = sum(map(Tensor.numel, targets)) // len(examples)  # for each row
        self.dropout = use_keyed_dropout(module)
        self.has_batch_norm = guard_batch_norm(module)
        self.layout = Layout(module, self.head)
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

        self.wide_layers = WideLayers()
        self.has_fast_convolutions = False  # whether `FastConvolutions` is applied to the module
        self.bf16 = False  # The trial step runs on the CPU, which may have to emulate bf16.
        self.cost = Cost(len(examples), self.layout.size)
        self.behaviour = self._run_trial_step(x, len(examples))
        self.bf16 = precision == "bf16" and not self.is_built_in_linear
        if trusted:
            self.watch_wide_layers(dict(module.named_parameters()))

    @property
    def parameters(self) -> list[Tensor]:
        return [parameter for parameter in self.module.parameters() if parameter.requires_grad]

    @property
    def frozen(self) -> Named:
        return {name: p for name, p in self.module.named_parameters() if not p.requires_grad}

    def move_to(self, device: torch.device) -> None:
        self.module.to(device)
        self._task.to(device, self.inputs.dtype)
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

    def __call__(self, x: Tree, key: Tensor | int = 0) -> Tree:
        """Return the outputs of `run` in the form that the task takes."""
        return self.output_format(self.run(x, key), self.inputs.dtype)

    def run(self, x: Tree, key: Tensor | int = 0) -> Tree:
        """Run the module on the tensors of the last `bind`. `key` seeds the dropout masks."""
        args, kwargs = self.call.arguments(x)
        with self._forward_pass(key):
            if self._linearized_at is None:
                return self._in_usual_format(self.module(*args, **kwargs))
            weights: Named = dict(self.module.named_parameters())
            return torch.add(*linearize(self.module, self._linearized_at, weights, (args, kwargs)))

    def linearized(self, weights: Tensor) -> "Network":
        """Return a network whose `run` is this one's first-order expansion around `weights`."""
        network = copy(self)
        network._linearized_at = self.layout.views(weights.clone())
        network.wide_layers, network.has_fast_convolutions = WideLayers(), False
        return network

    def targets(self, labels: Tree) -> Tree:
        return self._task.targets(labels, self.inputs.outputs, self.inputs.dtype)

    @property
    def ignores_padding(self) -> bool:
        return bool(self.inputs.tokens and getattr(self.module, "ignores_padding", False))

    def trim_padding(self, x: Tensor, targets: Tensor, host_ids: Tensor) -> tuple[Tensor, Tensor]:
        """Drop the trailing columns that hold only padding. `host_ids` is x, but on the CPU."""
        length = unpadded_length(
            host_ids, self.inputs.tokens.padding if self.inputs.tokens else None
        )
        if not x.is_cpu:  # Each length needs a CUDA graph of its own, so there should be few.
            length = math.ceil(length / _LENGTH_STEP) * _LENGTH_STEP
        follows_inputs = targets.shape == x.shape and not targets.is_floating_point()
        return x[..., :length], targets[..., :length] if follows_inputs else targets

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

    def functional(self, tensors: Named, x: Tree, key: Tensor) -> Tree:
        """Return one client's outputs as a function of its parameters and buffers, for `vmap`."""
        state = {alias: tensors[name] for alias, name in self._aliases.items() if name in tensors}
        args, kwargs = self.call.arguments(x)
        embeddings = BatchedEmbeddings() if "embedding" in self.cost.functions else nullcontext()
        with embeddings, self._forward_pass(key):
            outputs = functional_call(self.module, state, args, kwargs, tie_weights=False)
        for name, tensor in tensors.items():
            if state[name] is not tensor:  # The module has replaced this buffer.
                _copy_back(name, state[name], tensor)
        return self.output_format(self._in_usual_format(outputs), self.inputs.dtype)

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

    def watch_wide_layers(self, used_once: Collection[str]) -> None:
        if not self.bf16:
            self.wide_layers.watch(self.module, used_once, may_be_changed=not self.is_trusted)

    @contextmanager
    def _forward_pass(self, key: Tensor | int) -> Iterator[None]:
        if self.dropout:
            self.dropout.value, self.dropout.uses = key, 0
        with (
            torch.autocast(self.inputs.device.type, torch.bfloat16) if self.bf16 else nullcontext(),
            FastConvolutions() if self.has_fast_convolutions else nullcontext(),
            self.wide_layers.recording(),
        ):
            yield

    def _in_usual_format(self, outputs: Tree) -> Tree:
        """Undo channels-last, since a user's loss may call `view`."""
        return (
            trees.map_tensors(Tensor.contiguous, outputs) if self.has_fast_convolutions else outputs
        )

    def _fit_to_data(self, rows: Examples, data: FederatedData) -> Fit:
        """Set `self.inputs`, and check that the module takes these rows and suits the task.

        Integers are features, unless they can only be token ids or the module fails on floats.
        """
        candidates = [] if data.are_token_ids else [self.inputs]
        if data.are_token_ids or data.tokens:
            candidates.append(replace(self.inputs, tokens=data.tokens))
        errors = []
        for inputs in candidates:
            self.inputs = inputs
            x, labels = inputs.load(rows)
            try:
                return fit_module(self.module, x, self.targets(labels), len(rows), self._task, data)
            except UsageError as error:
                errors.append(error)
        if any(isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in self.module.modules()):
            raise errors[-1]  # This module is meant to take ids.
        raise errors[0]

    def _run_trial_step(self, x: Tree, rows: int) -> Behaviour:
        def forward() -> Tree:
            self.bind_copy(self.initial_weights, self.initial_buffers)
            outputs = self.run(trees.copy(x))
            if self.output_format.is_untouched:
                return outputs
            logits, length = logits_of(outputs), self.output_format.row_length
            if length and logits.numel() != length * rows:
                raise UsageError(
                    f"In training mode, the model gives {trees.describe(logits)} for {rows} rows, "
                    f"and the task needs {length} values for each row, as in evaluation mode."
                )
            return logits

        self.module.train()
        with explain_misfit(x, "In training mode, the model does not fit the data"):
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
