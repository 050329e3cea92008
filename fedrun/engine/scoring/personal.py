"""Build the model that each client predicts with: global, personal, or a fine-tuned copy."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from fedrun.config.schema import Settings
from fedrun.contracts.algorithm import Algorithm, ClientState
from fedrun.contracts.part import Named
from fedrun.contracts.task import Task
from fedrun.data.federated import FederatedData, Owners
from fedrun.engine import checks
from fedrun.engine.local.batches import ChunkWork
from fedrun.engine.local.chunk import ChunkTrainer
from fedrun.engine.local.clients import LocalClients
from fedrun.engine.local.local_parameters import LocalParameters
from fedrun.engine.local.plan import Plan
from fedrun.engine.state import State, clone_tensors
from fedrun.errors import UsageError
from fedrun.parts.hooks import overrides
from fedrun.support.usercode import seed_user_code

_MAX_AUTO_CLIENTS = 50  # Up to this many natural clients are evaluated under eval.clients=auto.


class ClientModel(NamedTuple):
    weights: Tensor  # flat
    buffers: Named


def has_personal_models(algorithm: Algorithm) -> bool:
    hooks = "local_parameters", "personal_weights", "personalize"
    return any(overrides(algorithm, Algorithm, hook) for hook in hooks)


def is_personal(settings: Settings, algorithm: Algorithm) -> bool:
    return has_personal_models(algorithm) or settings.eval.finetune_epochs > 0


def needs_training_rows(settings: Settings, algorithm: Algorithm) -> bool:
    """Return whether a client's model can only be built with that client's training rows."""
    return settings.eval.finetune_epochs > 0 or overrides(algorithm, Algorithm, "personalize")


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
    weights, buffers = local_parameters.start_tensors(state.model_weights, state.buffers, [stored])
    weights = weights.reshape(-1)
    if overrides(algorithm, Algorithm, "personal_weights"):
        initial = algorithm.first_client_state(state.weights)
        client_state = {k: stored.get(k, v).to(v, copy=True) for k, v in initial.items()}
        with checks.read_only(state.server.values(), "personal_weights changed state.server."):
            named = ClientState(client_state, client, dict(state.server))
            result = algorithm.personal_weights(weights.clone(), named)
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

    @torch.no_grad()
    def for_clients(self, state: State, clients: list[int]) -> Iterator[tuple[int, ClientModel]]:
        """Yield each client with its model, in any order."""
        sizes = self.plan.data.sizes
        with_rows = []
        if needs_training_rows(self.plan.settings, self.algorithm):
            # The clients without training rows have the highest numbers.
            with_rows = [client for client in clients if client < len(sizes)]
        global_model = ClientModel(state.model_weights, state.buffers)
        for client in sorted(set(clients) - set(with_rows)):
            yield client, self._personal_model(state, client) if self.is_personal else global_model
        for ids in self._plan.chunks(sorted(with_rows, key=lambda client: -sizes[client])):
            models = [self._personal_model(state, client) for client in ids]
            if overrides(self.algorithm, Algorithm, "personalize"):
                models = self._personalize(state, ids, models)
            if epochs := self.plan.settings.eval.finetune_epochs:
                clients_to_tune = self._start(self._tuner, state, ids, models)
                models = _models_of(clients_to_tune, clients_to_tune.train(epochs))
            yield from zip(ids, models, strict=True)

    def _personal_model(self, state: State, client: int) -> ClientModel:
        return personal_model(self.algorithm, self.local_parameters, state, client)

    def _personalize(
        self, state: State, ids: list[int], models: list[ClientModel]
    ) -> list[ClientModel]:
        # No trial has shown that a user's `personalize` can take several clients at once.
        if len(ids) > 1 and not self.plan.settings.algo.is_built_in:
            pairs = zip(ids, models, strict=True)
            return [self._personalize(state, [client], [model])[0] for client, model in pairs]
        clients = self._start(self._personalizer, state, ids, models)
        seed_user_code(self.plan.settings, "personalize", state.round, ids[0])
        message = "personalize changed clients.start or clients.server_state in place."
        with checks.read_only([clients.start, *state.server.values()], message):
            weights = self.algorithm.personalize(clients)
        return _models_of(clients, clients.stepper.expand(weights, "The result of personalize"))

    def _start(
        self, trainer: ChunkTrainer, state: State, ids: list[int], models: list[ClientModel]
    ) -> LocalClients:
        """Return these clients, each with its own model as if all of that were local."""
        starts = {
            client: state.clients.get(client, {}) | trainer.local_parameters.local_tensors(*model)
            for client, model in zip(ids, models, strict=True)
        }
        work = ChunkWork(state.round, ids, self.plan.data.sizes[ids])
        seed_user_code(self.plan.settings, "client", state.round, ids[0])
        examples = self.plan.data.examples_of(ids)
        return trainer.make_clients(replace(state, clients=starts), work, examples)

    @cached_property
    def _plan(self) -> Plan:
        settings = self.plan.settings
        epochs = settings.eval.finetune_epochs or settings.client.epochs
        client = replace(settings.client.with_constant_lr(), epochs=epochs)
        return replace(
            self.plan, settings=replace(settings, client=client), why_no_subspace="tuning"
        )

    @cached_property
    def _tuner(self) -> ChunkTrainer:
        all_local = LocalParameters(self.plan.network.module, [""])
        return ChunkTrainer(self._plan, Algorithm(), self.task, all_local)

    @cached_property
    def _personalizer(self) -> ChunkTrainer:
        return replace(self._tuner, algorithm=self.algorithm)


def _models_of(clients: LocalClients, weights: Tensor) -> list[ClientModel]:
    """Return each client's model. The buffers are copied, since their memory will be reused."""
    buffers = clone_tensors(clients.objective.buffers)
    return [
        ClientModel(weights[row], {name: buffer[row] for name, buffer in buffers.items()})
        for row in range(len(weights))
    ]
