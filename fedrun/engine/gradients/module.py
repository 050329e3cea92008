"""The gradient of any module, by autograd."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedrun.contracts.algorithm import Forward
from fedrun.contracts.part import Named
from fedrun.engine.gradients.objective import (
    BatchRows,
    DenseObjective,
    Gradient,
    Pieces,
    Problem,
    Product,
)
from fedrun.engine.gradients.own_loss import OwnLoss
from fedrun.engine.gradients.workspace import Workspace
from fedrun.engine.state import cloned
from fedrun.support import private_torch


@dataclass(frozen=True)
class _Views:
    """Flat weights and gradients as the module's tensors, which are dear to make at every step."""

    memory: tuple  # what they are views of
    tensors: Named  # the weights and buffers
    leaves: list[Tensor]  # the weights, for autograd
    rooms: list[Tensor]  # for the gradients


class ModuleObjective(DenseObjective):
    """One client runs the module as it is, on its own memory; several run as one through `vmap`."""

    def __init__(self, problem: Problem, workspace: Workspace) -> None:
        super().__init__(problem)
        self.buffers = workspace.buffers("trained", problem.buffers)
        for name, buffer in self.buffers.items():
            buffer.copy_(problem.buffers[name])
        self._views: _Views | None = None
        self.network.module.train()

    def gradient(
        self, weights: Tensor, batch: BatchRows, out: Tensor, own_loss: OwnLoss | None = None
    ) -> Gradient:
        arguments = self._arguments(batch)
        return self._gradient(weights, self.buffers, batch.part, out, arguments, own_loss)

    def loose_gradient(
        self, weights: Tensor, batch: BatchRows, out: Tensor, own_loss: OwnLoss | None = None
    ) -> Gradient:
        arguments, loose = self._arguments(batch), len(weights) == 1
        return self._gradient(weights, self.buffers, batch.part, out, arguments, own_loss, loose)

    def _arguments(self, batch: BatchRows) -> tuple[Tensor, ...]:
        # Without dropout the keys are not read, and the rows only fill their place.
        keys = (batch.rows if batch.keys is None else batch.keys)[:, 0]
        x, targets = self.network.trimmed(self._inputs(batch), batch.of(self.problem.targets))
        return x, keys, targets, batch.scale

    def _gradient(
        self,
        weights: Tensor,
        buffers: Named,
        part: slice,  # of the buffers' rows
        out: Tensor,
        arguments: tuple[Tensor, ...],
        own_loss: OwnLoss | None,
        loose: bool = False,
    ) -> Gradient:
        x, keys, targets, scale = arguments
        references = self._references(own_loss.references, part, x, keys) if own_loss else {}
        views = self._views_of(weights, buffers, part, out)
        with torch.enable_grad():
            if own_loss:
                forward = self._forward(views.tensors, x.clone(), keys)
                outputs = forward.outputs.detach().clone()
                ends, errors = own_loss.of_rows(x, targets, forward, references), scale
            else:
                ends = self._outputs(views.tensors, x, keys)
                outputs = ends.detach()
                errors = self._errors(outputs, targets, scale)
            pieces = self._backward(ends, errors, views)
        if len(x) == 1:
            self.network.settle()
        _store(pieces, views.rooms, loose)
        return Gradient(self._losses(outputs, targets), pieces if len(x) == 1 else None)

    def _outputs(self, tensors: Named, x: Tensor, keys: Tensor) -> Tensor:
        if len(x) == 1:
            return self.network(x[0], keys[0]).unsqueeze(0)
        return torch.vmap(self.network.functional)(tensors, x, keys)

    def _forward(self, tensors: Named, x: Tensor, keys: Tensor) -> Forward:
        network = self.network

        def of_client(own: Named | None, x: Tensor, key: Tensor) -> Forward:
            with network.head_inputs() as seen:
                outputs = network(x, key) if own is None else network.functional(own, x, key)
            return Forward(outputs, seen[-1].reshape(len(x), -1))

        if len(x) == 1:
            return Forward(*(value.unsqueeze(0) for value in of_client(None, x[0], keys[0])))
        return torch.vmap(of_client)(tensors, x, keys)

    def _backward(self, ends: Tensor, errors: Tensor, views: _Views) -> Pieces:
        wide = self.network.wide_calls if len(ends) == 1 else {}
        wrt = [wide[place][1] if place in wide else leaf for place, leaf in enumerate(views.leaves)]
        found = torch.autograd.grad(ends, wrt, errors, allow_unused=True)
        pieces: Pieces = {place: own for place, own in enumerate(found) if own is not None}
        for place, (inputs, _) in wide.items():
            pieces[place] = Product(
                found[place].flatten(0, -2).T, inputs.detach(), views.rooms[place]
            )
        self.network.wide_calls.clear()
        return pieces

    def _references(self, weights: Named, part: slice, x: Tensor, keys: Tensor) -> dict:
        """In evaluation mode, and with the buffers that the round began with."""
        if not weights:
            return {}
        network, found = self.network, {}
        network.module.eval()
        for name, flat in weights.items():
            buffers = cloned({key: own[part] for key, own in self.problem.buffers.items()})
            tensors = network.layout.views(flat) | buffers
            if len(x) == 1:
                network.bind_copy(flat[0], {key: own[0] for key, own in buffers.items()})
                self._views = None
            found[name] = self._forward(tensors, x.clone(), keys)
        network.module.train()
        return found

    def _views_of(self, weights: Tensor, buffers: Named, part: slice, out: Tensor) -> _Views:
        memory = weights.data_ptr(), out.data_ptr(), part
        # On a GPU, `Network.bind` may have made copies, which the last step has left behind.
        if self._views and self._views.memory == memory and not weights.is_cuda:
            return self._views
        split, own = self.network.layout.views, 0 if len(weights) == 1 else slice(None)
        buffers = {name: buffer[part][own] for name, buffer in buffers.items()}
        if len(weights) == 1:
            named = split(weights[0])
            self.network.bind(named | buffers)
            leaves = self.network.parameters
        else:
            named = {name: view.detach().requires_grad_() for name, view in split(weights).items()}
            leaves = list(named.values())
        self._views = _Views(memory, named | buffers, leaves, list(split(out[own]).values()))
        return self._views


class ReplayedObjective(ModuleObjective):
    """On a GPU, with the whole gradient as one CUDA graph.

    A graph works on fixed addresses. Each step therefore copies its clients to the first rows of
    the graphs' memory, so that one graph serves every step of its shape.
    """

    def __init__(self, problem: Problem, workspace: Workspace) -> None:
        super().__init__(problem, workspace)
        self._workspace, clients = workspace, len(problem.sizes)
        self._graph_weights = workspace.vectors("graph weights", clients, self.start)
        self._graph_gradients = workspace.vectors("graph gradients", clients, self.start)
        self._graph_buffers = workspace.buffers("graph", problem.buffers)

    def gradient(
        self, weights: Tensor, batch: BatchRows, out: Tensor, own_loss: OwnLoss | None = None
    ) -> Gradient:
        if own_loss:  # A graph would freeze whatever it does in Python.
            return super().gradient(weights, batch, out, own_loss)
        front = slice(0, len(weights))
        graph_weights, graph_gradients = self._graph_weights[front], self._graph_gradients[front]
        graph_buffers = [buffer[front] for buffer in self._graph_buffers.values()]
        client_buffers = [buffer[batch.part] for buffer in self.buffers.values()]

        def step(*arguments: Tensor) -> Tensor:
            return self._gradient(
                graph_weights, self._graph_buffers, front, graph_gradients, arguments, None
            ).losses

        graph_weights.copy_(weights)
        private_torch.copy_each(graph_buffers, client_buffers)
        losses = self._workspace.replays(batch.rows.shape, step, *self._arguments(batch))
        private_torch.copy_each(client_buffers, graph_buffers)
        out.copy_(graph_gradients)
        return Gradient(losses)

    loose_gradient = gradient


def _store(pieces: Pieces, rooms: list[Tensor], loose: bool) -> None:
    """Move the pieces into their rooms. If `loose`, those that an optimiser can take stay."""
    for place, room in enumerate(rooms):
        piece = pieces.get(place)
        if piece is None:
            room.zero_()
        elif isinstance(piece, Product):
            pieces[place] = piece if loose else piece.computed()
        elif not loose or piece.is_sparse or piece.stride() != room.stride():
            pieces[place] = room.copy_(piece.to_dense())
