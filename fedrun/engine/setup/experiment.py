"""Loading the data and building the parts that a run's settings choose."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from fedrun.config.schema import Choice, Settings
from fedrun.contracts.algorithm import Algorithm
from fedrun.contracts.layout import Layout
from fedrun.contracts.model import MODEL_FILES, START_WEIGHTS
from fedrun.contracts.part import Part
from fedrun.contracts.participation import Participation
from fedrun.contracts.stage import Stage
from fedrun.contracts.task import Task
from fedrun.data.federated import FederatedData
from fedrun.data.io.cache import fingerprint, hash_files
from fedrun.data.load import load_data
from fedrun.data.prepare.scaling import TargetScaling
from fedrun.engine.checks import HiddenSizes
from fedrun.engine.local.local_parameters import LocalParameters
from fedrun.engine.machine import process
from fedrun.engine.network.layers import convert_to_logits
from fedrun.engine.network.network import Network
from fedrun.engine.network.trace import trace_network
from fedrun.engine.round.draw import CohortSampler
from fedrun.engine.round.stages import Stages
from fedrun.engine.scoring.personal import find_scored_owners, is_personal
from fedrun.engine.scoring.stopping import EarlyStopping
from fedrun.engine.setup import checks, rates, scales
from fedrun.engine.setup import task as tasks
from fedrun.engine.setup.algorithm import ALGORITHM_FILES, build_model, make_setup
from fedrun.engine.setup.choices import Choices
from fedrun.engine.setup.needs import ResourceNeeds
from fedrun.engine.setup.private_examples import StepPlanner, check_private_examples
from fedrun.engine.state import State
from fedrun.errors import UsageError
from fedrun.models.weights import load_weights
from fedrun.parts import build
from fedrun.parts.hooks import dependencies, overrides, unknown_hooks
from fedrun.support import console, seeds, trees, usercode


def _gives_privacy(stage: Any) -> bool:
    """Return whether a stage's class protects clients or examples. A function does not show it."""
    return getattr(stage, "hides_cohort", False) or _protects_examples(stage)


def _protects_examples(stage: Any) -> bool:
    return getattr(stage, "private_gradient", Stage.private_gradient) is not Stage.private_gradient


class Experiment:
    """A run's data, model and other parts, with every `auto` setting fitted to the data.

    A branch passes its origin's `model_seed`, so that weights which are not trained are the same.
    """

    def __init__(self, settings: Settings, model_seed: int | None = None) -> None:
        self.model_seed = settings.seed if model_seed is None else model_seed
        usercode.forget()
        seeds.seed_globally(settings.data_seed, "import")
        for choice in [settings.algo, settings.model, settings.participation]:
            build.load(choice)  # A mistyped name should not wait for the data.
        stages = [build.load(choice) for choice in settings.stages]
        self._set_up(settings, any(map(_gives_privacy, stages)))
        # If a user's function builds the private stage, that shows only once it has been built.
        was_left_unprotected = settings.data.protect == "auto" and not self.settings.data.protect
        if self.stages.hiding and was_left_unprotected:
            self._set_up(settings, is_private=True)

    def _set_up(self, settings: Settings, is_private: bool) -> None:
        self.settings = settings
        self.parts: dict[str, Part] = {}  # by group
        self.warnings: list[str] = []
        self.depends_on: set[str] = set()  # the settings that the parts list in `Part.depends_on`
        self.algorithm: Algorithm = self.build(settings.algo, Algorithm, settings=settings)
        self.warnings.clear()  # The algorithm is built again once the settings are adapted.
        self.depends_on.clear()
        self.choices = choices = Choices(settings)
        scales.choose_protection(choices, is_private, is_personal(settings, self.algorithm))
        self.settings = settings = choices.settings
        self.task, self.data = self._task_and_data()
        if settings.client.class_weight != "none" and not self.data.task_traits.one_class_per_row:
            problem = f"client.class_weight needs classes, and the task is {self.data.task}."
            raise UsageError(problem)

        if amount := settings.client.label_smoothing:
            self.task = self.parts["task"] = tasks.with_label_smoothing(self.task, amount)

        checks.check_model(settings.model, self.data)
        module = build_model(settings, self.data.preparation, self.model_seed)
        hooks = settings.model_hooks
        module, self.data, trusted = hooks.prepare_training(module, self.data, settings)
        if weights := build.applied_by_fedrun(settings.model, "weights"):
            path = Path(str(weights)).expanduser()
            load_weights(module, path, self.data.outputs)
            self.data.fingerprints[START_WEIGHTS] = hash_files([path])
        self.network = Network(module, self.data, self.task, settings.precision, trusted=trusted)
        self.initial = State(0, self.network.initial_weights, self.network.initial_buffers)
        if not settings.task.is_built_in:
            tasks.check_task(self.task, self.data, self.network, settings)
        if metrics := build.load_metrics(settings.task):
            tasks.check_metrics(metrics, self.data, self.network)
        self.predictor = tasks.choose_predictor(self.task, self.data, self.network)
        main_metric = self.task.main_metric
        self._adapt(choices)
        settings = self.settings
        self._set_up_algorithm()
        local_names = self.algorithm.local_parameters(module, self.network.head)
        self.local_parameters = LocalParameters(module, local_names)
        self._build_participation_and_stages()
        self.owners = find_scored_owners(settings, self.algorithm, self.data)
        self.stopping = EarlyStopping(
            settings,
            self.data,
            self.metric_directions,
            main_metric=main_metric,
            is_personal=self.owners is not None and is_personal(settings, self.algorithm),
            has_global_model=not self.local_parameters,
        )
        self.warnings += self._model_warnings()
        self.trace, self.why_not_traced = trace_network(
            settings, self.network, self.task, self.data
        )

    def _set_up_algorithm(self) -> None:
        network = self.network
        files: list[str] = []
        setup = make_setup(
            self.settings,
            self.data.preparation,
            network.module,
            head=network.head,
            classes=network.inputs.outputs if network.output_format.has_logits else 0,
            clients=len(self.data.sizes),
            has_server_rows=self.data.server is not None,
            on_read=files.append,
        )
        usercode.seed_user_code(self.settings, "set_up")
        self.warnings += self.algorithm.set_up(setup) or []
        if self.settings.eval.samples:
            self.warnings += checks.check_draws(
                self.settings, self.algorithm, network, self.data, self.predictor
            )
        if files:
            self.data.fingerprints[ALGORITHM_FILES] = fingerprint(files)

    def _build_participation_and_stages(self) -> None:
        settings, data, network = self.settings, self.data, self.network
        # If each example is protected, the numbers of rows are public, and those of tokens are not.
        protects_examples = any(_protects_examples(build.load(stage)) for stage in settings.stages)
        sizes = data.sizes if protects_examples else self._client_sizes()
        self.hides_sizes = settings.data.protect is True and not protects_examples
        context: dict[str, Any] = {
            "settings": settings,
            "sizes": HiddenSizes(len(sizes)) if self.hides_sizes else sizes,
            "names": data.client_names,
            "task": data.task,
            "outputs": max(network.inputs.outputs, len(data.labels or ())),
            "input_shape": data.input_shape,
            "layout": Layout(network.module, network.head, self.local_parameters.parameters),
        }
        participation = self.build(settings.participation, Participation, **context)
        self.sampler = CohortSampler(settings, participation, data.sizes, sizes)
        planner = StepPlanner(data, network, self.task, self.algorithm, self.sampler)
        if protects_examples:
            check_private_examples(settings, planner)
        context["planned_steps"] = planner.planned_steps
        stages = {
            choice.config_group: self.build(choice, Stage, **context) for choice in settings.stages
        }
        self.stages = Stages(stages)
        if self.stages.private and not protects_examples:
            raise UsageError("A stage that defines private_gradient must be named by its class.")
        checks.check_stages(self.stages, self.algorithm, network, self.local_parameters)

    def _adapt(self, choices: Choices) -> None:
        """Use the data to choose the settings that the user did not set. Rebuild the algorithm."""
        if not self.settings.model.is_built_in and self.settings.model.ends_in == "auto":
            last = self.network.behaviour.last_function.lower()
            wants_logits = self.settings.task.is_built_in and self.data.task_traits.takes_logits
            if wants_logits and last in ("softmax", "sigmoid"):
                choices.choose("model.ends_in", last, "the model gives probabilities")
                convert_to_logits(self.network.module, last)
            else:
                choices.choose("model.ends_in", "logits")
        self.data = scales.scale_data(choices, self.data, self.network, self.task)
        if scaling := self.data.preparation.find(TargetScaling):
            self.task = self.parts["task"] = cast(Any, self.task).standardized(scaling.std)
        if self.settings.adaptable:
            with process.torch_settings(torch.device("cpu"), "fp32", threads=1):
                rates.adapt_rates(choices, self.data, self.network, self.task, self.algorithm)
            if not choices.settings.data.protect:
                for key, value in self.algorithm.adapt(choices.settings, self.data.sizes).items():
                    choices.adapt(key, value, "it suits these clients' sizes and rate")
        self.settings = choices.final_settings(self.settings)
        self.algorithm = self.build(self.settings.algo, Algorithm, settings=self.settings)

    @cached_property
    def needs(self) -> ResourceNeeds:
        theta = self.initial.weights
        states = [self.algorithm.first_client_state(theta)]
        for stage in self.stages.by_group.values():
            states.append(stage.first_client_state(self.local_parameters.drop_local(theta)))
        state_bytes = sum(tensor.nbytes for state in states for tensor in state.values())
        return ResourceNeeds(
            self.settings,
            self.data,
            self.network,
            cohort=self.sampler.cohort,
            bytes_per_client=self.local_parameters.bytes + state_bytes,
            gathers_rows=self.stages.need_all_rows or self.algorithm.gathers_updates,
            parts=list(self.parts.values()),
            is_linear=self.trace is not None and self.trace.form.is_linear,
        )

    @cached_property
    def frozen_fingerprint(self) -> str | None:
        """A fingerprint of the frozen parameters, which no checkpoint holds."""
        if MODEL_FILES in self.data.fingerprints:  # The files' fingerprint covers them.
            return None
        frozen = [tensor.detach().cpu() for tensor in self.network.frozen.values()]
        # Single precision gives a branch in another precision its origin's fingerprint.
        values = [(x.float() if x.is_floating_point() else x).numpy() for x in frozen]
        return fingerprint(*values) if values else None

    @property
    def metric_directions(self) -> dict[str, str]:
        return {k: v for part in self.parts.values() for k, v in part.metric_directions.items()}

    def build(self, choice: Choice, contract: type, **context: Any) -> Any:
        return self._register(build.build(choice, contract, **context), choice, contract)

    def _register(self, part: Any, choice: Choice, contract: type) -> Any:
        self.parts[choice.config_group] = part
        self.warnings += [*unknown_hooks(part, contract), *(part.check(self.settings) or [])]
        if choice.config_group != "logger":  # A logger changes no result.
            self.depends_on.update(dependencies(part, build.load(choice)))
        return part

    def warn_once(self, warning: str) -> None:
        """Warn at once of a problem that shows only during training, unless it is a repeat."""
        if warning not in self.warnings:
            self.warnings.append(warning)
            console.warn(warning)

    def _task_and_data(self) -> tuple[Task, FederatedData]:
        settings, pooled = self.settings, self.algorithm.pools_clients
        if settings.task.name == "auto":
            data = load_data(settings, pooled)
            if data.task == "any" and data.items:
                raise UsageError(
                    f"The targets, {trees.describe(data.items.first.targets)} in a batch of one, "
                    "do not show which loss to use. Give yours as `task`, or choose a built-in "
                    "one, which fedrun --help task lists. Classes must be numbered from 0. In a "
                    "dict item, data.label names the targets."
                )
            return self.build(replace(settings.task, name=data.task), Task), data
        task = self._register(tasks.build_task(settings.task), settings.task, Task)
        if settings.data.task == "auto":
            settings = replace(settings, data=settings.data.with_options(task=task.kind))
        data = load_data(settings, pooled)
        tasks.match_task_to_data(task, data, settings)
        return task, data

    def _model_warnings(self) -> Iterator[str]:
        behaviour = self.network.behaviour
        name = type(self.algorithm).__name__
        if overrides(self.algorithm, Algorithm, "local_parameters") and not self.local_parameters:
            yield f"{name} finds nothing in this model to keep on the clients, so all is sent."
        if overrides(self.algorithm, Algorithm, "personal_weights") and self.network.has_batch_norm:
            yield (
                f"{name}'s personal weights are scored with the global model's BatchNorm "
                "statistics, which may not fit them. Prefer a model with GroupNorm or LayerNorm."
            )
        if behaviour.changed_attributes:
            yield (
                f"The model changes {behaviour.changed_attributes[0]} as it runs. That is no "
                "buffer, so all clients share it and it is not checkpointed. Use register_buffer."
            )

    def _client_sizes(self) -> np.ndarray:
        """Count each client's examples as the task does, which may be by tokens and not rows."""
        if self.data.has_live_targets or not overrides(self.task, Task, "sizes"):
            return self.data.sizes
        labels = map(self.data.targets_of, range(len(self.data.sizes)))
        targets = map(self.network.targets, map(self.network.inputs.upload_labels, labels))
        return np.array([self.task.sizes(y).double().sum().item() for y in targets])
