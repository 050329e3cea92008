"""Compute the gradient of any PyTorch module with autograd."""

from typing import NamedTuple

import torch
from torch import Tensor

from fedrun.contracts.batch import Forward
from fedrun.contracts.part import Named
from fedrun.engine.gradients.custom_loss import CustomLoss
from fedrun.engine.gradients.objective import (
    BatchRows,
    ByParameter,
    Objective,
    Problem,
    Product,
    StepResult,
)
from fedrun.support import trees
from fedrun.support.trees import Tree


class _Views(NamedTuple):
    """Views of the flat weights and gradients in the module's shapes, cached between steps."""

    cache_key: tuple  # the addresses of the flat weights and gradients, and the clients
    tensors: Named  # the weights and buffers
    leaves: list[Tensor]  # the weights, for autograd
    gradients: list[Tensor]


class ModuleObjective(Objective):
    """Runs the module directly for a single client, and through `vmap` for several clients."""

    def __init__(self, problem: Problem, purpose: str = "trained") -> None:
        super().__init__(problem)
        self.buffers = problem.workspace.buffers(purpose, problem.buffers)
        for name, buffer in self.buffers.items():
            buffer.copy_(problem.buffers[name])
        self.rebind()

    def rebind(self) -> None:
        self._views: _Views | None = None
        self.network.module.train()

    def gradient(self, weights: Tensor, batch: BatchRows, out: Tensor, fill: bool) -> StepResult:
        x, targets = self.stacked_examples(batch)
        keys, loss = batch.dropout_keys, batch.custom_loss
        references = self._references(loss, batch.clients, x, keys) if loss else {}
        views = self._get_views(weights, self.buffers, batch.clients, out)
        with torch.enable_grad():
            if loss is None:
                attached = self._outputs(views.tensors, x, keys)
                outputs = attached.detach()
                errors = self._errors(outputs, targets, batch.scale)
            else:
                forward = self._forward(views.tensors, x.clone(), keys)
                outputs = forward.outputs.detach().clone()
                attached, errors = loss.row_losses(x, targets, forward, references), batch.scale
        gradients = self._backward(attached, errors, views, fill)
        return self._losses(outputs, targets), gradients

    def stacked_examples(self, batch: BatchRows) -> tuple[Tree, Tree]:
        """Return the inputs and targets, [clients, rows, ...], without columns of mere padding."""
        x, targets = self.load(batch)
        if not self.network.ignores_padding or (batch.examples and not x.is_cpu):
            return x, targets
        ids = x if x.is_cpu else torch.from_numpy(self.problem.x[batch.host_rows])
        return self.network.trim_padding(x, targets, ids)

    def _outputs(self, tensors: Named, x: Tensor, keys: Tensor) -> Tensor:
        if len(x) == 1:
            return self.network(x[0], keys[0]).unsqueeze(0)
        return torch.vmap(self.network.functional)(tensors, x, keys)

    def _forward(self, tensors: Named, x: Tensor, keys: Tensor) -> Forward:
        """Run the model, and return the inputs of its last layer as well as its outputs."""
        network = self.network

        def run_client(named: Named | None, x: Tensor, key: Tensor) -> Forward:
            with network.head_inputs() as head_inputs:
                outputs = network(x, key) if named is None else network.functional(named, x, key)
            return Forward(outputs, head_inputs[-1].reshape(len(x), -1))

        if len(x) == 1:
            return Forward(*(value.unsqueeze(0) for value in run_client(None, x[0], keys[0])))
        return torch.vmap(run_client)(tensors, x, keys)

    def _backward(self, y: Tensor, errors: Tensor, views: _Views, fill: bool) -> ByParameter | None:
        """Backpropagate `errors` (∂loss/∂y). For one client, large layers give a `Product`."""
        is_single = len(y) == 1
        calls_each_once = self.network.is_trusted or self.problem.form is not None
        wide = self.network.wide_layers.calls if is_single and calls_each_once else {}
        # For a wide layer, differentiate with respect to its output and not its weight.
        wrt = [wide[index][1] if index in wide else leaf for index, leaf in enumerate(views.leaves)]
        grads = torch.autograd.grad(y, wrt, errors, allow_unused=True)
        used: ByParameter = {index: grad for index, grad in enumerate(grads) if grad is not None}
        for index, (x, _) in wide.items():
            if index in used:
                errors = grads[index].flatten(0, -2)
                used[index] = Product(errors.T, x.detach(), views.gradients[index])
        self.network.wide_layers.calls.clear()
        if is_single:
            self.network.sync_replaced()
        _store(used, views.gradients, copy_all=fill or not is_single)
        return used if is_single else None

    def _references(self, loss: CustomLoss, clients: slice, x: Tree, keys: Tensor) -> dict:
        """Run each reference model of a custom loss, in eval mode with the initial buffers."""
        if not loss.references:
            return {}
        forwards = {}
        self.network.module.eval()
        for name, weights in loss.references.items():
            buffers = {key: buffer[clients].clone() for key, buffer in self.problem.buffers.items()}
            tensors = self.network.layout.views(weights) | buffers
            if len(x) == 1:
                self.network.bind_copy(weights[0], {key: rows[0] for key, rows in buffers.items()})
                self._views = None
            forwards[name] = self._forward(tensors, trees.copy(x), keys)
        self.network.module.train()
        return forwards

    def _get_views(self, weights: Tensor, buffers: Named, clients: slice, out: Tensor) -> _Views:
        """Return the views for this step. For a single client, also bind the module to them."""
        cache_key = weights.data_ptr(), out.data_ptr(), clients
        # On a GPU, `Network.bind` may have made copies, which are out of date after a step.
        if self._views and self._views.cache_key == cache_key and not weights.is_cuda:
            return self._views
        split = self.network.layout.views
        rows = 0 if len(weights) == 1 else slice(None)  # A single client has no client axis.
        buffers = {name: buffer[clients][rows] for name, buffer in buffers.items()}
        if len(weights) == 1:
            named = split(weights[0])
            self.network.bind(named | buffers)
            leaves = self.network.parameters
        else:
            named = {name: view.detach().requires_grad_() for name, view in split(weights).items()}
            leaves = list(named.values())
        self._views = _Views(cache_key, named | buffers, leaves, list(split(out[rows]).values()))
        return self._views


def _store(gradients: ByParameter, views: list[Tensor], copy_all: bool) -> None:
    """Copy gradients into their views: all, or only those that an optimiser cannot use directly."""
    for index, view in enumerate(views):
        gradient = gradients.get(index)
        if gradient is None:
            view.zero_()
        elif isinstance(gradient, Product):
            gradients[index] = gradient.compute() if copy_all else gradient
        elif copy_all or gradient.is_sparse or gradient.stride() != view.stride():
            gradients[index] = view.copy_(gradient.to_dense())
