"""Build the model that each client predicts with: global, personal, or a fine-tuned copy."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from fedrun.config.schema import Settings
from fedrun.contracts.algorithm import Algorithm
from fedrun.contracts.part import Named
from fedrun.contracts.task import Task
from fedrun.data.federated import FederatedData, Owners
from fedrun.engine.local.batches import ChunkWork
from fedrun.engine.local.chunk import ChunkTrainer
from fedrun.engine.local.local_parameters import LocalParameters
from fedrun.engine.local.plan import Plan
from fedrun.engine.state import State
from fedrun.errors import UsageError
from fedrun.parts.hooks import overrides

_MAX_AUTO_CLIENTS = 50  # Up to this many natural clients are evaluated under eval.clients=auto.


class ClientModel(NamedTuple):
    weights: Tensor  # flat
    buffers: Named


def has_personal_models(algorithm: Algorithm) -> bool:
    hooks = "local_parameters", "personal_weights"
    return any(overrides(algorithm, Algorithm, hook) for hook in hooks)


def is_personal(settings: Settings, algorithm: Algorithm) -> bool:
    return has_personal_models(algorithm) or settings.eval.finetune_epochs > 0


def find_scored_owners(
    settings: Settings, algorithm: Algorithm, data: FederatedData
) -> Owners | None:
    """Return which client each held-out row belongs to, or None if clients are not evaluated."""
    personal = is_personal(settings, algorithm)
    wanted = settings.eval.clients
    if settings.eval.finetune_epochs and (algorithm.pools_clients or wanted is False):
        raise UsageError(
            "eval.finetune_epochs needs clients that are scored on their own rows, which "
            f"{'eval.clients=false' if wanted is False else 'pooled training'} rules out."
        )
    if wanted == "auto":
        wanted = personal or 0 < data.natural_clients <= _MAX_AUTO_CLIENTS
    if not wanted or not data.held_out:
        return None
    if data.find_owners is None:
        raise UsageError(
            f"data={settings.data.name} is read client by client, and its held-out rows belong to "
            "other clients than those that train. Set eval.clients=false."
        )
    owners = data.find_owners()
    if personal and not any(owners.sizes[clients].any() for clients in owners.of_rows.values()):
        remedy = {} if "test" in data.source_rows else {"data.val_fraction": 0.1}
        raise UsageError(
            "No client that trains has held-out rows, so personal models cannot be scored. Hold "
            "out rows and not clients, with data.split_by=row or data.val_fraction.",
            {"data.split_by": "row", **remedy},
        )
    return owners


def personal_model(
    algorithm: Algorithm, local_parameters: LocalParameters, state: State, client: int
) -> ClientModel:
    """Return a client's model before fine-tuning. An untrained client uses the initial state."""
    stored = state.clients.get(client, {})
    weights, buffers = local_parameters.start_tensors(state.weights, state.buffers, [stored])
    weights = weights.reshape(-1)
    if overrides(algorithm, Algorithm, "personal_weights"):
        initial = algorithm.first_client_state(state.weights)
        client_state = {k: stored.get(k, v).to(v, copy=True) for k, v in initial.items()}
        result = algorithm.personal_weights(weights.clone(), client_state)
        if getattr(result, "shape", None) != weights.shape:
            raise UsageError("personal_weights must return a tensor of the shape [parameters].")
        weights = result.to(weights)
    return ClientModel(weights, {name: rows[0] for name, rows in buffers.items()})


@dataclass(frozen=True)
class ClientModels:
    """Builds the clients' models for evaluation, and fine-tunes them if the settings ask to."""

    plan: Plan
    algorithm: Algorithm
    task: Task
    local_parameters: LocalParameters

    @property
    def is_personal(self) -> bool:
        return is_personal(self.plan.settings, self.algorithm)

    def for_clients(self, state: State, clients: list[int]) -> Iterator[tuple[int, ClientModel]]:
        """Yield each client with its model, in any order."""
        sizes = self.plan.data.sizes
        to_tune = []
        if self.plan.settings.eval.finetune_epochs:  # Clients with no training rows come last.
            to_tune = [client for client in clients if client < len(sizes)]
        global_model = ClientModel(state.weights, state.buffers)
        for client in sorted(set(clients) - set(to_tune)):
            yield client, self._personal_model(state, client) if self.is_personal else global_model
        if to_tune:
            for ids in self._tuner.plan.chunks(sorted(to_tune, key=lambda client: -sizes[client])):
                yield from zip(ids, self._fine_tune(state, ids), strict=True)

    def _personal_model(self, state: State, client: int) -> ClientModel:
        return personal_model(self.algorithm, self.local_parameters, state, client)

    def _fine_tune(self, state: State, ids: list[int]) -> Iterator[ClientModel]:
        """Train these clients' models for one round. Each client keeps its whole trained model."""
        data, local = self.plan.data, self._tuner.local_parameters
        models = {client: self._personal_model(state, client) for client in ids}
        starts = {client: local.local_tensors(*model) for client, model in models.items()}
        work = ChunkWork(state.round, ids, data.sizes[ids])
        tuned = self._tuner.train(replace(state, clients=starts), work, data.examples_of(ids)).state
        states = [{name: rows[i] for name, rows in tuned.items()} for i in range(len(ids))]
        weights, buffers = local.start_tensors(state.weights, state.buffers, states)
        for row in range(len(ids)):
            yield ClientModel(weights[row], {name: buffer[row] for name, buffer in buffers.items()})

    @cached_property
    def _tuner(self) -> ChunkTrainer:
        epochs = self.plan.settings.eval.finetune_epochs
        client = replace(self.plan.settings.client, epochs=epochs, schedule="constant")
        settings = replace(self.plan.settings, client=client)
        plan = replace(self.plan, settings=settings, why_no_subspace="tuning")
        all_local = LocalParameters(plan.network.module, [""])
        return ChunkTrainer(plan, Algorithm(), self.task, all_local)
