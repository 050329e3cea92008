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
from fedrun.support import private_torch, trees
from fedrun.support.trees import Tree


class _Views(NamedTuple):
    """Views of the flat weights and gradients in the module's shapes, cached between steps."""

    cache_key: tuple  # the addresses of the flat weights and gradients, and the clients
    tensors: Named  # the weights and buffers
    leaves: list[Tensor]  # the weights, for autograd
    gradients: list[Tensor]


class ModuleObjective(Objective):
    """Runs the module directly for a single client, and through `vmap` for several clients."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.buffers = problem.workspace.buffers("trained", problem.buffers)
        for name, buffer in self.buffers.items():
            buffer.copy_(problem.buffers[name])
        self.rebind()

    def rebind(self) -> None:
        self._views: _Views | None = None
        self.network.module.train()

    def gradient(self, weights: Tensor, batch: BatchRows, out: Tensor, fill: bool) -> StepResult:
        x, keys, targets, scale = self._batch_data(batch)
        loss = batch.custom_loss
        references = self._references(loss, batch.clients, x, keys) if loss else {}
        views = self._get_views(weights, self.buffers, batch.clients, out)
        if loss is None:
            return self._task_gradient(views, x, keys, targets, scale, fill)
        with torch.enable_grad():
            forward = self._forward(views.tensors, x.clone(), keys)
            outputs = forward.outputs.detach().clone()
            losses = loss.row_losses(x, targets, forward, references)
        gradients = self._backward(losses, scale, views, fill)
        return self._losses(outputs, targets), gradients

    def _batch_data(self, batch: BatchRows) -> tuple[Tensor, ...]:
        # A model without dropout never reads the keys, so the row indices serve as a placeholder.
        keys = (batch.rows if batch.keys is None else batch.keys)[:, 0]
        x, targets = self.network.trim_padding(*self.load(batch))
        return x, keys, targets, batch.scale

    def _task_gradient(
        self, views: _Views, x: Tensor, keys: Tensor, targets: Tensor, scale: Tensor, fill: bool
    ) -> StepResult:
        with torch.enable_grad():
            attached = self._outputs(views.tensors, x, keys)
            outputs = attached.detach()
            errors = self._errors(outputs, targets, scale)
        gradients = self._backward(attached, errors, views, fill)
        return self._losses(outputs, targets), gradients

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
        wide = self.network.wide_calls if is_single and calls_each_once else {}
        # For a wide layer, differentiate with respect to its output and not its weight.
        wrt = [wide[index][1] if index in wide else leaf for index, leaf in enumerate(views.leaves)]
        grads = torch.autograd.grad(y, wrt, errors, allow_unused=True)
        used: ByParameter = {index: grad for index, grad in enumerate(grads) if grad is not None}
        for index, (x, _) in wide.items():
            used[index] = Product(grads[index].flatten(0, -2).T, x.detach(), views.gradients[index])
        self.network.wide_calls.clear()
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


class ReplayedObjective(ModuleObjective):
    """Computes the gradient on a GPU by replaying a CUDA graph.

    A graph works on fixed addresses. Each step therefore copies its clients' tensors to the first
    rows of the graphs' memory, so that one graph serves all steps with the same shape.
    """

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        workspace = problem.workspace
        self._graph_weights = workspace.vectors("graph weights", len(problem.sizes), self.start)
        self._graph_gradients = workspace.vectors("graph gradients", len(problem.sizes), self.start)
        self._graph_buffers = workspace.buffers("graph", problem.buffers)

    def gradient(self, weights: Tensor, batch: BatchRows, out: Tensor, fill: bool) -> StepResult:
        if batch.custom_loss:  # A graph would not repeat what the loss function does in Python.
            return super().gradient(weights, batch, out, fill=True)
        rows = slice(0, len(weights))
        graph_weights, graph_out = self._graph_weights[rows], self._graph_gradients[rows]
        graph_buffers = [buffer[rows] for buffer in self._graph_buffers.values()]
        client_buffers = [buffer[batch.clients] for buffer in self.buffers.values()]

        def step(x: Tensor, keys: Tensor, targets: Tensor, scale: Tensor) -> Tensor:
            views = self._get_views(graph_weights, self._graph_buffers, rows, graph_out)
            return self._task_gradient(views, x, keys, targets, scale, fill=True)[0]

        graph_weights.copy_(weights)
        private_torch.copy_each(graph_buffers, client_buffers)
        losses = self.problem.workspace.graphs(batch.rows.shape, step, *self._batch_data(batch))
        private_torch.copy_each(client_buffers, graph_buffers)
        out.copy_(graph_out)
        return losses, None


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
