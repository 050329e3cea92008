"""From settings to parts, and then to an engine that runs them on this rank."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn

from fedrun.config.schema import Choice, Settings
from fedrun.contracts.algorithm import Algorithm
from fedrun.contracts.model import MODEL_FILES
from fedrun.contracts.part import Part
from fedrun.contracts.participation import Participation
from fedrun.contracts.stage import Stage
from fedrun.contracts.task import Task
from fedrun.data.examples import FederatedData, evenly_spaced, token_spec
from fedrun.data.io.cache import fingerprint
from fedrun.data.load import load_data
from fedrun.engine import checks
from fedrun.engine.local.chunk import ChunkTrainer
from fedrun.engine.local.local_parameters import LocalParameters
from fedrun.engine.local.plan import Plan, first_plan
from fedrun.engine.machine import process
from fedrun.engine.machine.hardware import Allowance
from fedrun.engine.machine.ranks import Ranks
from fedrun.engine.machine.spill import Spill, StoreTensor, in_memory
from fedrun.engine.network.network import Network
from fedrun.engine.network.probabilities import give_logits
from fedrun.engine.round.draw import CohortSampler
from fedrun.engine.round.stages import Stages
from fedrun.engine.round.train import Trainer
from fedrun.engine.scoring.evaluator import Evaluator
from fedrun.engine.scoring.personal import Personal, is_personal, scored_owners
from fedrun.engine.scoring.stopping import Stopping
from fedrun.engine.setup import trial
from fedrun.engine.setup.choices import Choices
from fedrun.engine.setup.needs import Needs
from fedrun.engine.setup.rates import adapt_rates
from fedrun.engine.setup.scales import choose_protection, scaled
from fedrun.engine.setup.stage_checks import check_stages, stage_facts
from fedrun.engine.state import State
from fedrun.errors import UsageError
from fedrun.parts import build, usercode
from fedrun.parts.hooks import dependencies, overrides, unknown_hooks
from fedrun.support import console, seeds
from fedrun.tasks.regression import StandardizedRegression


@dataclass(frozen=True)
class Engine:
    trainer: Trainer
    evaluator: Evaluator
    personal: Personal
    state: State  # to start from
    placement: dict[str, Any]  # what rounding depends on
    facts: dict[str, dict[str, Any]]  # what the stages say of themselves, by group


def built_model(settings: Settings, preparation: dict[str, Any], seed: int) -> nn.Module:
    seeds.seed_globally(seed, "model")
    module = build.build(
        settings.model,
        nn.Module,
        input_shape=tuple(preparation["input_shape"]),
        outputs=preparation["outputs"],
        token_spec=token_spec(preparation),
        is_multilabel=preparation["task"] == "multilabel",
    )
    if not settings.model.is_built_in:
        give_logits(module, settings.model.ends_in)
    return module


def _check_model_fits(settings: Settings, data: FederatedData) -> None:
    name, traits = settings.model.name, settings.model.traits
    if data.are_ids and not traits.reads_token_ids:
        raise UsageError(f"model={name} cannot read token ids.", {"model": "lstm"})
    if traits.only_task not in (None, data.task):
        raise UsageError(
            f"model={name} is only for {traits.only_task} tasks, and this task is {data.task}.",
            {"model": "lr"},
        )
    if data.is_sparse and traits.needs_sequences:
        raise UsageError(f"model={name} needs sequences, and this data's rows have no order.")


class Experiment:
    """`model_seed` is for a branch, whose model is built as its origin's was."""

    def __init__(self, settings: Settings, model_seed: int | None = None) -> None:
        self.model_seed = settings.seed if model_seed is None else model_seed
        usercode.forget()
        seeds.seed_globally(settings.data_seed, "import")
        for choice in [settings.algo, settings.model, settings.participation]:
            build.load(choice)  # A mistyped name should not wait for the data.
        stages = [build.load(choice) for choice in settings.stages]
        self._set_up(settings, any(getattr(stage, "hides_cohort", False) for stage in stages))
        if (
            self.stages.hiding
            and settings.data.protect == "auto"
            and not self.settings.data.protect
        ):
            self._set_up(settings, is_private=True)  # A function has made that stage.

    def _set_up(self, settings: Settings, is_private: bool) -> None:
        self.settings = settings
        self.parts: dict[str, Part] = {}  # by group
        self.warnings: list[str] = []
        self._dependencies: dict[str, tuple[str, ...]] = {}
        self.algorithm: Algorithm = self.build(settings.algo, Algorithm, settings=settings)
        self.warnings.clear()  # It is built again, once the settings are adapted.
        self.choices = choices = Choices(settings)
        choose_protection(choices, is_private, is_personal(settings, self.algorithm))
        self.settings = settings = choices.settings
        self.task, self.data = self._task_and_data()
        if settings.client.class_weight != "none" and self.data.task != "multiclass":
            raise UsageError(
                f"client.class_weight needs classes, and the task is {self.data.task}."
            )

        _check_model_fits(settings, self.data)
        module = built_model(settings, self.data.preparation, self.model_seed)
        hooks = settings.model_hooks
        module, self.data, trusted = hooks.prepare_training(module, self.data, settings)
        self.network = Network(module, self.data, settings.precision, trusted=trusted)
        if not settings.task.is_built_in:
            self._check_task()
        self._adapt(choices)
        settings = self.settings
        self.local_parameters = LocalParameters(
            module, self.algorithm.local_parameters(module, self.network.head)
        )

        sizes = self._client_sizes()
        offered = {
            "settings": settings,
            "sizes": checks.HiddenSizes(len(sizes)) if settings.data.protect else sizes,
            "names": self.data.client_names,
            "task": self.data.task,
        }
        participation = self.build(settings.participation, Participation, **offered)
        self.sampler = CohortSampler(settings, participation, self.data.sizes, sizes)
        self.stages = Stages(
            {own.group: self.build(own, Stage, **offered) for own in settings.stages}
        )
        check_stages(self.stages, self.algorithm, self.network, self.local_parameters)
        self.owners = scored_owners(settings, self.algorithm, self.data)
        self.stopping = Stopping(
            settings,
            self.data,
            self.metric_directions,
            is_personal=self.owners is not None and is_personal(settings, self.algorithm),
            has_global_model=not self.local_parameters,
        )
        self.warnings += self._model_warnings()

    def _adapt(self, choices: Choices) -> None:
        """Fit the open settings to the data, and build the algorithm again with their values."""
        if not self.settings.model.is_built_in and self.settings.model.ends_in == "auto":
            last = self.network.habits.last_function.lower()
            wants_logits = self.settings.task.is_built_in and self.data.task != "regression"
            if wants_logits and last in ("softmax", "sigmoid"):
                choices.choose("model.ends_in", last, "the model gives probabilities")
                give_logits(self.network.module, last)
            else:
                choices.choose("model.ends_in", "logits")
        self.data = scaled(choices, self.data, self.network, self.task)
        if targets := self.data.preparation.get("target_scale"):
            self.task = self.parts["task"] = StandardizedRegression(targets["std"])
        if self.settings.adaptable:
            with process.configured(torch.device("cpu"), "fp32", threads=1):
                adapt_rates(choices, self.data, self.network, self.task, self.algorithm)
            if not choices.settings.data.protect:
                for key, value in self.algorithm.adapt(choices.settings, self.data.sizes).items():
                    choices.adapt(key, value, "it suits these clients' sizes and rate")
        self.settings = choices.applied_to(self.settings)
        self.algorithm = self.build(self.settings.algo, Algorithm, settings=self.settings)

    def _check_task(self) -> None:
        inputs, train = self.network.inputs, self.data.train
        count = 6 if inputs.per_position else 64
        targets = inputs.targets(train.take(evenly_spaced(len(train), count)).y)
        outputs = checks.random_outputs(targets, inputs.outputs if inputs.per_position else None)
        checks.check_task(self.task, outputs, targets)
        if checks.couples_rows(self.task, outputs, targets):
            vars(self.task)["couples_rows"] = True

    @property
    def depends_on(self) -> set[str]:
        """See `Part.depends_on`. A logger changes no result."""
        return {
            key for group, keys in self._dependencies.items() if group != "logger" for key in keys
        }

    @cached_property
    def initial(self) -> State:
        """In host memory, and without the parts' own state."""
        return State(0, self.network.initial_weights, self.network.initial_buffers)

    @cached_property
    def needs(self) -> Needs:
        theta = self.initial.weights
        states = [self.algorithm.first_client_state(theta)]
        for stage in self.stages.by_group.values():
            states.append(stage.first_client_state(self.local_parameters.narrowed(theta)))
        return Needs(
            self.settings,
            self.data,
            self.network,
            cohort=self.sampler.cohort,
            bytes_per_client=self.local_parameters.bytes
            + sum(v.nbytes for s in states for v in s.values()),
            gathers_rows=self.stages.need_all_rows,
            parts=list(self.parts.values()),
        )

    @cached_property
    def frozen_fingerprint(self) -> str | None:
        """Of the parameters that are not trained, and so are in no checkpoint."""
        frozen = [own.detach().cpu() for own in self.network.frozen.values()]
        if MODEL_FILES in self.data.fingerprints:
            return None
        # In single precision, which a branch in another precision has in common with its origin.
        values = [(own.float() if own.is_floating_point() else own).numpy() for own in frozen]
        return fingerprint(*values) if values else None

    @property
    def metric_directions(self) -> dict[str, str]:
        return {k: v for part in self.parts.values() for k, v in part.metric_directions.items()}

    def build(self, choice: Choice, contract: type, **offered: Any) -> Any:
        """A part, checked against its contract and the settings."""
        self.parts[choice.group] = part = build.build(choice, contract, **offered)
        self.warnings += [*unknown_hooks(part, contract), *(part.check(self.settings) or [])]
        self._dependencies[choice.group] = dependencies(part, build.load(choice))
        return part

    def warn_once(self, warning: str) -> None:
        """For what shows only once the rounds have begun."""
        if warning not in self.warnings:
            self.warnings.append(warning)
            console.warn(warning)

    @contextmanager
    def engine(self, allowance: Allowance, ranks: Ranks, stored: dict | None) -> Iterator[Engine]:
        """Set this rank up to go on from a `State.stored`, or from the start."""
        settings, network = self.settings, self.network
        device, threads = allowance.device(ranks.local_rank), settings.threads
        plan = self._first_plan(allowance.chunk_memory(device))
        if threads == "auto":
            flops = self.needs.examples_per_round * plan.flops_per_example
            threads = allowance.threads(flops, ranks.local_size)
        with process.configured(device, settings.precision, threads):
            network.move_to(device)
            plan = self._tried(plan)
            spills = self.needs.spills(allowance, ranks.local_size)
            keep = Spill(self.needs.client_state_bytes) if spills else in_memory
            # Never inherited, since a subclass may give other functions.
            may_count_calls = not vars(type(self.algorithm)).get("hooks_keep_nothing")
            trainer = Trainer(
                ChunkTrainer(
                    plan, self.algorithm, self.task, self.local_parameters, may_count_calls
                ),
                stages=self.stages,
                local_parameters=self.local_parameters,
                sizes=self.sampler.sizes,
                ranks=ranks,
                has_client_state=self.needs.bytes_per_client > 0,
                keep=keep,
            )
            personal = Personal(plan, self.algorithm, self.task, self.local_parameters)
            evaluator = Evaluator(personal, self.owners, ranks)
            placement = {
                "device": torch.cuda.get_device_name(device) if allowance.gpus else "cpu",
                "workers": ranks.size,
                "threads": threads,
                "path": plan.describe(self.sampler.cohort),
            }
            state = self._state(stored, keep)
            facts = stage_facts(self.stages, trainer.chunks, self.local_parameters, state)
            yield Engine(trainer, evaluator, personal, state, placement, facts)

    def _task_and_data(self) -> tuple[Task, FederatedData]:
        """Either may decide the other."""
        settings, pooled = self.settings, self.algorithm.pools_clients
        if settings.task.name == "auto":
            data = load_data(settings, pooled)
            return self.build(replace(settings.task, name=data.task), Task), data
        task = self.build(settings.task, Task)
        if settings.data.task == "auto":
            settings = replace(settings, data=settings.data.having(task=task.kind))
        data = load_data(settings, pooled)
        if task.kind not in ("auto", data.task):
            raise UsageError(
                f"The task {settings.task.title} is {task.kind}, and data={settings.data.name} "
                f"is read as {data.task}."
            )
        return task, data

    def _model_warnings(self) -> Iterator[str]:
        habits = self.network.habits
        name = type(self.algorithm).__name__
        if overrides(self.algorithm, Algorithm, "local_parameters") and not self.local_parameters:
            yield f"{name} finds nothing in this model to keep on the clients, so all is sent."
        if overrides(self.algorithm, Algorithm, "personal_weights") and self.network.has_batch_norm:
            yield (
                f"{name}'s personal weights are scored with the global model's BatchNorm "
                "statistics, which may not fit them. Prefer a model with GroupNorm or LayerNorm."
            )
        if habits.changing:
            yield (
                f"The model changes {habits.changing[0]} as it runs. That is no buffer, so all "
                "clients share it and it is not checkpointed. Use register_buffer."
            )

    def _client_sizes(self) -> np.ndarray:
        if not overrides(self.task, Task, "sizes"):
            return self.data.sizes
        targets = map(self.data.targets_of, range(len(self.data.sizes)))
        encode = self.network.inputs.targets
        return np.array([self.task.sizes(encode(own)).double().sum().item() for own in targets])

    def _first_plan(self, memory: float) -> Plan:
        algorithm, theta = self.algorithm, self.initial.weights
        has_state = algorithm.first_client_state(theta) or algorithm.first_server_state(theta)
        return first_plan(
            self.settings,
            self.data,
            self.network,
            memory=memory,
            claims_subspace=bool(vars(type(algorithm)).get("subspace")),  # never inherited
            keeps_state=bool(has_state or self.local_parameters),
        )

    def _tried(self, plan: Plan) -> Plan:
        settings, algorithm = self.settings, self.algorithm
        if self.task.couples_rows:
            return replace(plan, why_alone="the loss couples a batch's rows")
        if not settings.algo.is_built_in and trial.mixes_clients(plan, algorithm, self.task):
            self.warnings.append(
                "client_update combines the rows of several clients. Which clients share a call is "
                "up to the engine, so each now gets a call of its own, where a median or a mean "
                "over dim=0 changes nothing. Reduce with dim=1. An aggregator belongs in a "
                "fedrun.Stage's aggregate, chosen with aggregate=custom."
            )
            return replace(plan, why_alone="client_update combines clients")
        if settings.algo.is_built_in and settings.task.is_built_in and self.network.is_trusted:
            return plan  # The tests vouch for these.
        # From the initial state, so that a resumed run takes the same path.
        return trial.tried(plan, algorithm, self.task, self.local_parameters, self._state(None))

    def _state(self, stored: dict | None, keep: StoreTensor = in_memory) -> State:
        """On the device, with first values for whatever state the parts do not have yet."""
        layout, inputs = self.network.layout, self.network.inputs
        stored = stored or self.initial.stored(layout)
        state = State.restored(stored, layout, inputs.device, inputs.dtype, keep)
        # The first release stored only the real part of a complex buffer.
        for name, first in self.initial.buffers.items():
            if first.is_complex() and not state.buffers[name].is_complex():
                state.buffers[name] = first.to(inputs.device)
        usercode.seed_own_code(self.settings, "server state")
        parts = {
            group: stage.first_server_state(self.local_parameters.narrowed(state.weights).clone())
            | state.parts.get(group, {})
            for group, stage in self.stages.by_group.items()
        }
        server = self.algorithm.first_server_state(state.weights.clone()) | state.server
        for own in [server, *parts.values()]:
            checks.check_lasting(own, "first_server_state")
        return replace(state, server=server, parts=state.parts | parts)
