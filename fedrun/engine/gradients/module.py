"""The gradient of any module, by autograd."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedrun.data.examples import Examples
from fedrun.engine.gradients.objective import DenseObjective, Objective, gather
from fedrun.engine.local.batches import Batch
from fedrun.engine.local.workspace import Workspace
from fedrun.engine.network.network import Network
from fedrun.engine.state import State
from fedrun.tasks import Task


class ModuleObjective(DenseObjective):
    """One client runs the module as it is, on its own memory; several run as one through `vmap`."""

    def __init__(
        self,
        network: Network,
        task: Task,
        examples: Examples,
        state: State,
        workspace: Workspace,
        clients: int,
    ) -> None:
        super().__init__(network, task, examples, state)
        self.buffers, self._workspace = workspace.buffers(clients, state.buffers), workspace
        self._bound_to: slice | None = None
        self._momenta: list[Tensor] = []
        # By place in the layout. A wide layer's gradient is kept as its two thin factors.
        self._gradients: dict[int, Tensor | None] = {}
        self._factors: dict[int, tuple[Tensor, Tensor]] = {}
        network.module.train()

    def gradient(self, weights: Tensor, batch: Batch, out: Tensor) -> Tensor:
        # On a GPU, `Network.bind` may have made copies, which the last step has left behind.
        if batch.part != self._bound_to or weights.is_cuda:
            self._bind(weights, out, batch.part)
        return self._differentiate(*self._arguments(batch))

    def _arguments(self, batch: Batch) -> tuple[Tensor, ...]:
        # Without dropout the keys are not read, and the rows only fill their place.
        keys = (batch.rows if batch.keys is None else batch.keys)[:, 0]
        return self._features(batch), keys, gather(self._targets, batch), batch.scale

    def _differentiate(self, x: Tensor, keys: Tensor, targets: Tensor, scale: Tensor) -> Tensor:
        network = self.network
        with torch.enable_grad():
            if len(x) == 1:
                outputs = network(x[0], keys[0]).unsqueeze(0)
            else:
                outputs = torch.vmap(network.functional)(self._tensors, x, keys)
            losses, errors = self._loss_and_errors(outputs.detach(), targets, scale)
            wide = network.wide_calls if len(x) == 1 else {}
            wrt = [
                wide[place][1] if place in wide else leaf for place, leaf in enumerate(self._leaves)
            ]
            found = torch.autograd.grad(outputs, wrt, errors, allow_unused=True)
        self._factors = {place: (found[place].T, call[0].detach()) for place, call in wide.items()}
        self._gradients = {place: own for place, own in enumerate(found) if place not in wide}
        network.wide_calls.clear()
        if len(x) == 1:
            network.settle()
        return losses

    def descend_directly(self, lr: float, decay: float) -> None:
        while self._factors:
            place, factors = self._factors.popitem()
            self._leaves[place].addmm_(*factors, beta=1 - lr * decay, alpha=-lr)

    def operands(self, buffers: Sequence[Tensor], flat: bool) -> list[list[Tensor]]:
        is_alone = len(buffers[0]) == 1
        gradients = self._collect(loose=is_alone and not flat)
        if not is_alone:
            return super().operands(buffers, flat)
        # As in torch.optim.SGD, a tensor that got no gradient sits the step out.
        self._momenta = self._momenta or list(self.network.layout.views(buffers[2][0]).values())
        weights, momenta = (
            [own[place] for place in gradients] for own in (self._leaves, self._momenta)
        )
        return [weights, list(gradients.values()), momenta]

    def _collect(self, loose: bool) -> dict[int, Tensor]:
        """Move the gradients into `out`. If `loose`, those that fit may stay where they are."""
        gradients = {at: torch.mm(*own, out=self._slots[at]) for at, own in self._factors.items()}
        self._factors = {}
        while self._gradients:
            place, own = self._gradients.popitem()
            slot = self._slots[place]
            if own is None:
                slot.zero_()
            elif loose and not own.is_sparse and own.stride() == slot.stride():
                gradients[place] = own
            else:
                gradients[place] = slot.copy_(own.to_dense())
        return gradients

    def _bind(self, weights: Tensor, out: Tensor, part: slice) -> None:
        own = 0 if len(weights) == 1 else slice(None)
        views = self.network.layout.views
        buffers = {name: buffer[part][own] for name, buffer in self.buffers.items()}
        if len(weights) == 1:
            self.network.bind(views(weights[0]) | buffers)
            self._leaves = self.network.parameters
        else:
            leaves = {name: view.detach().requires_grad_() for name, view in views(weights).items()}
            self._leaves, self._tensors = list(leaves.values()), leaves | buffers
        self._slots = list(views(out[own]).values())
        self._bound_to, self._momenta = part, []


class ReplayedObjective(ModuleObjective):
    """On a GPU, with the whole gradient as one CUDA graph."""

    def gradient(self, weights: Tensor, batch: Batch, out: Tensor) -> Tensor:
        def into_out(*arguments: Tensor) -> Tensor:
            self._bind(weights, out, batch.part)
            losses = self._differentiate(*arguments)
            self._collect(loose=False)
            return losses

        key = batch.part.start, batch.rows.shape
        return self._workspace.replays(key, into_out, *self._arguments(batch))

    def operands(self, buffers: Sequence[Tensor], flat: bool) -> list[list[Tensor]]:
        return Objective.operands(self, buffers, flat)
