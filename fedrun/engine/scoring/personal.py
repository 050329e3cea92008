"""The model that each client predicts with: the global one, its own, or a tuned copy of either."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from fedrun.config.schema import Settings
from fedrun.contracts.algorithm import Algorithm
from fedrun.contracts.part import Named
from fedrun.contracts.task import Task
from fedrun.data.examples import FederatedData, Owners
from fedrun.engine.local.batches import Work
from fedrun.engine.local.chunk import ChunkTrainer
from fedrun.engine.local.local_parameters import LocalParameters
from fedrun.engine.local.plan import Plan
from fedrun.engine.state import State
from fedrun.errors import UsageError
from fedrun.parts.hooks import overrides

_MOST_BY_DEFAULT = 50


class Model(NamedTuple):
    weights: Tensor
    buffers: Named


def has_own_models(algorithm: Algorithm) -> bool:
    hooks = "local_parameters", "personal_weights"
    return any(overrides(algorithm, Algorithm, hook) for hook in hooks)


def is_personal(settings: Settings, algorithm: Algorithm) -> bool:
    return has_own_models(algorithm) or settings.eval.finetune_epochs > 0


def scored_owners(settings: Settings, algorithm: Algorithm, data: FederatedData) -> Owners | None:
    """Whose the held-out rows are, if each client is to be scored."""
    personal, wanted = is_personal(settings, algorithm), settings.eval.clients
    if settings.eval.finetune_epochs and (algorithm.pools_clients or wanted is False):
        raise UsageError(
            "eval.finetune_epochs needs clients that are scored on their own rows, which "
            f"{'eval.clients=false' if wanted is False else 'pooled training'} rules out."
        )
    if wanted == "auto":
        wanted = personal or 0 < data.natural_clients <= _MOST_BY_DEFAULT
    if not wanted or not data.held_out:
        return None
    if data.find_owners is None:
        raise UsageError(
            f"data={settings.data.name} is read client by client, and its held-out rows belong to "
            "other clients than those that train. Set eval.clients=false."
        )
    owners = data.find_owners()
    if personal and not any(owners.sizes[own].any() for own in owners.of_rows.values()):
        remedy = {"data.split_by": "row"} if "test" in data.source_rows else {}
        raise UsageError(
            "No client that trains has held-out rows, so personal models cannot be scored. Hold "
            "out rows and not clients, with data.split_by=row or data.val_fraction.",
            remedy or {"data.split_by": "row", "data.val_fraction": 0.1},
        )
    return owners


def own_model(
    algorithm: Algorithm, local_parameters: LocalParameters, state: State, client: int
) -> Model:
    """Before any fine-tuning. A client that has not trained has its first state."""
    stored = state.clients.get(client, {})
    weights, buffers = local_parameters.first_tensors(state.weights, state.buffers, [stored])
    weights = weights.reshape(-1)
    if overrides(algorithm, Algorithm, "personal_weights"):
        first = algorithm.first_client_state(state.weights)
        own = {name: stored.get(name, value).to(value, copy=True) for name, value in first.items()}
        chosen = algorithm.personal_weights(weights.clone(), own)
        if getattr(chosen, "shape", None) != weights.shape:
            raise UsageError("personal_weights must return a tensor of the shape [parameters].")
        weights = chosen.to(weights)
    return Model(weights, {name: rows[0] for name, rows in buffers.items()})


@dataclass(frozen=True)
class Personal:
    plan: Plan
    algorithm: Algorithm
    task: Task
    local_parameters: LocalParameters

    @property
    def is_personal(self) -> bool:
        return is_personal(self.plan.settings, self.algorithm)

    @property
    def has_global_model(self) -> bool:
        return not self.local_parameters

    def models(self, state: State, clients: Sequence[int]) -> Iterator[tuple[int, Model]]:
        """In any order. Clients without training rows have nothing to tune on."""
        sizes, shared = self.plan.data.sizes, Model(state.weights, state.buffers)
        tuning = [
            own for own in clients if self.plan.settings.eval.finetune_epochs and own < len(sizes)
        ]
        for client in sorted(set(clients) - set(tuning)):
            yield client, self._untuned(state, client) if self.is_personal else shared
        tuning.sort(key=lambda client: -sizes[client])
        for ids in self._tuner.plan.chunks(tuning) if tuning else ():
            yield from zip(ids, self._tuned(state, ids), strict=True)

    def _untuned(self, state: State, client: int) -> Model:
        return own_model(self.algorithm, self.local_parameters, state, client)

    def _tuned(self, state: State, ids: list[int]) -> Iterator[Model]:
        """As algo=local would train for one round, from each client's own model."""
        data, whole = self.plan.data, self._whole
        starts = {client: whole.state_of(*self._untuned(state, client)) for client in ids}
        work = Work(state.round, ids, data.sizes[ids])
        tuned = self._tuner.train(replace(state, clients=starts), work, data.of_clients(ids)).state
        rows = [{name: own[row] for name, own in tuned.items()} for row in range(len(ids))]
        weights, buffers = whole.first_tensors(state.weights, state.buffers, rows)
        for row, own in enumerate(weights):
            yield Model(own, {name: buffer[row] for name, buffer in buffers.items()})

    @cached_property
    def _whole(self) -> LocalParameters:
        return LocalParameters(self.plan.network.module, [""])

    @cached_property
    def _tuner(self) -> ChunkTrainer:
        settings = self.plan.settings
        client = replace(settings.client, epochs=settings.eval.finetune_epochs, schedule="constant")
        plan = replace(self.plan, settings=replace(settings, client=client), why_dense="tuning")
        return ChunkTrainer(plan, Algorithm(), self.task, self._whole)
