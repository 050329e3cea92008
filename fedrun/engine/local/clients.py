"""Local SGD for a chunk of clients: the handle that an algorithm is given."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from fedrun.config.schema import Settings
from fedrun.engine.gradients.objective import Objective
from fedrun.engine.local.batches import Batch, Batches
from fedrun.engine.local.workspace import Workspace
from fedrun.engine.server import client_lr
from fedrun.engine.state import Named, State
from fedrun.errors import UsageError
from fedrun.support import seeds


class LocalClients:
    """Implements `fedrun.Clients`. Nothing here reads a value back from the device."""

    def __init__(
        self,
        settings: Settings,
        state: State,
        ids: Sequence[int],
        sizes: np.ndarray,
        objective: Objective,
        batches: Batches,
        workspace: Workspace,
    ) -> None:
        self.ids, self.objective, self.batches = ids, objective, batches
        self._seed, self._config, self._sizes = settings.seed, settings.client, sizes
        self.round = state.round + 1
        self.lr = client_lr(settings.client, self.round, settings.rounds)
        self.epochs, self.momentum = settings.client.epochs, settings.client.momentum
        self.start, self.server_state = objective.start, state.server
        self.state: Named = {}
        self.loss = self.start.new_zeros((), dtype=torch.float64)  # summed over all rows seen
        self._in_subspace = self.start is not state.weights
        self._noise: list[np.random.Generator] = []

        self._buffers = workspace.vectors(len(ids), self.start)
        self.iterates, _, momenta = self._buffers
        self.iterates.copy_(self.start)
        if self.momentum:
            momenta.zero_()

    @property
    def weights(self) -> Tensor:
        return self.iterates.clone()

    @property
    def sizes(self) -> Tensor:
        return self._uploaded(self._sizes[:, None])

    @property
    def steps(self) -> Tensor:
        return self._uploaded(self.batches.steps[:, None])

    def noise(self) -> Tensor:
        if self._in_subspace:
            raise UsageError("Noise leaves a client's subspace. Remove `subspace = True`.")
        self._noise = self._noise or [
            seeds.generator(self._seed, "noise", self.round, client) for client in self.ids
        ]
        return self._uploaded(np.stack([own.normal(size=len(self.start)) for own in self._noise]))

    def train(
        self,
        epochs: int | None = None,
        correction: Callable[[Tensor], Tensor] | None = None,
        average: bool = False,
    ) -> Tensor:
        before = self.batches.steps.copy()
        total = torch.zeros_like(self.iterates) if average else None
        for _ in range(self.epochs if epochs is None else epochs):
            for step in self.batches.epoch():
                term = correction(self.iterates).expand_as(self.iterates) if correction else None
                for batch in step:
                    weights = self._step(batch, term)
                    if total is not None:
                        total[batch.part].add_(weights)
        if total is None:
            return self.weights
        return total.div_(self._uploaded((self.batches.steps - before)[:, None]))

    def _step(self, batch: Batch, term: Tensor | None) -> Tensor:
        """One step of `torch.optim.SGD` for the batch's clients, whose weights it returns."""
        config, is_all = self._config, len(batch.rows) == len(self.ids)
        buffers = self._buffers if is_all else [buffer[batch.part] for buffer in self._buffers]
        weights, gradients, _ = buffers
        self.loss += self.objective.gradient(weights, batch, gradients).mul_(batch.real).sum()

        decay = config.weight_decay
        mask = self.objective.network.decays if decay else None
        adjusted = bool(config.clip_norm) or term is not None or mask is not None
        if not (adjusted or self.momentum):
            self.objective.descend_directly(self.lr, decay)
        operands = self.objective.operands(buffers, flat=adjusted)
        if config.clip_norm:
            gradients *= (config.clip_norm / (gradients.norm(dim=1, keepdim=True) + 1e-6)).clamp_(
                max=1
            )
        if term is not None:
            gradients += term[batch.part]
        if mask is not None:
            gradients.addcmul_(weights, mask, value=decay)
        torch._fused_sgd_(
            operands[0],
            operands[1],
            operands[2] if self.momentum else [],
            weight_decay=decay if mask is None else 0.0,
            momentum=self.momentum,
            lr=self.lr,
            dampening=0.0,
            nesterov=False,
            maximize=False,
            is_first_step=False,
        )
        return weights

    def _uploaded(self, values: np.ndarray) -> Tensor:
        return self.objective.network.inputs.upload(values, self.start.dtype)
