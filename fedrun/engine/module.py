"""The gradient of any module, by autograd."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedrun.data.examples import Examples
from fedrun.engine.batches import Batch
from fedrun.engine.network import Network
from fedrun.engine.objectives import DenseObjective
from fedrun.engine.state import State
from fedrun.tasks import Task


class ModuleObjective(DenseObjective):
    """One client runs the module as it is, on its own memory; several run as one through `vmap`."""

    def __init__(
        self, network: Network, task: Task, examples: Examples, state: State, clients: int
    ) -> None:
        super().__init__(network, task, examples, state)
        self.buffers = {name: torch.stack([own] * clients) for name, own in state.buffers.items()}
        self._bound_to: slice | None = None
        self._momenta: list[Tensor] = []
        # By place in the layout. A wide layer's gradient is kept as its two thin factors.
        self._gradients: dict[int, Tensor | None] = {}
        self._factors: dict[int, tuple[Tensor, Tensor]] = {}
        network.module.train()

    def gradient(self, weights: Tensor, batch: Batch, out: Tensor) -> Tensor:
        if batch.part != self._bound_to:
            self._bind(weights, out, batch.part)
        x, network = self._features(batch), self.network
        # Without dropout the keys are not read, and the rows only fill their place.
        keys = (batch.rows if batch.keys is None else batch.keys)[:, 0]
        with torch.enable_grad():
            if len(x) == 1:
                outputs = network(x[0], keys[0]).unsqueeze(0)
            else:
                outputs = torch.vmap(network.functional)(self._tensors, x, keys)
            losses, errors = self._loss_and_errors(outputs.detach(), batch)
            wide = network.wide_calls if len(x) == 1 else {}
            wrt = [
                wide[place][1] if place in wide else leaf for place, leaf in enumerate(self._leaves)
            ]
            found = torch.autograd.grad(outputs, wrt, errors, allow_unused=True)
        self._factors = {place: (found[place].T, call[0].detach()) for place, call in wide.items()}
        self._gradients = {place: own for place, own in enumerate(found) if place not in wide}
        if len(x) == 1:
            network.settle()
        return losses

    def descend_directly(self, lr: float, decay: float) -> None:
        while self._factors:
            place, factors = self._factors.popitem()
            self._leaves[place].addmm_(*factors, beta=1 - lr * decay, alpha=-lr)

    def operands(self, buffers: Sequence[Tensor], flat: bool) -> list[list[Tensor]]:
        is_alone = len(buffers[0]) == 1
        gradients = {at: torch.mm(*own, out=self._slots[at]) for at, own in self._factors.items()}
        while self._gradients:
            place, own = self._gradients.popitem()
            slot = self._slots[place]
            if own is None:
                slot.zero_()
            elif is_alone and not flat and not own.is_sparse and own.stride() == slot.stride():
                gradients[place] = own  # The update can take it where it is.
            else:
                gradients[place] = slot.copy_(own.to_dense())
        if not is_alone:
            return super().operands(buffers, flat)
        # As in torch.optim.SGD, a tensor that got no gradient sits the step out.
        self._momenta = self._momenta or list(self.network.layout.views(buffers[2][0]).values())
        weights, momenta = (
            [own[place] for place in gradients] for own in (self._leaves, self._momenta)
        )
        return [weights, list(gradients.values()), momenta]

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
