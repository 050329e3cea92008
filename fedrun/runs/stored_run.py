"""Load the models of a stored run. Most of them do not need the run's data."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fedrun.config import values
from fedrun.config.schema import Choice
from fedrun.contracts.algorithm import Algorithm
from fedrun.contracts.layout import Layout
from fedrun.contracts.model import MODEL_FILES
from fedrun.contracts.task import Predictions, Task, predict_outputs
from fedrun.data.prepare.preparation import Preparation
from fedrun.data.prepare.scaling import TargetScaling
from fedrun.data.prepare.token_ids import TokenIds
from fedrun.data.prepare.tokenizers import PretrainedTokenizer
from fedrun.engine.local.local_parameters import LocalParameters
from fedrun.engine.machine import hardware, process
from fedrun.engine.machine.ranks import Ranks
from fedrun.engine.scoring.personal import (
    ClientModel,
    has_personal_models,
    needs_training_rows,
    personal_model,
)
from fedrun.engine.setup.algorithm import build_model, make_setup
from fedrun.engine.setup.engine import start_engine
from fedrun.engine.setup.experiment import Experiment
from fedrun.engine.setup.task import build_task
from fedrun.engine.state import State
from fedrun.errors import UsageError, did_you_mean
from fedrun.parts import build
from fedrun.runs import checkpoint, migrations, start
from fedrun.runs import folder as run_folder
from fedrun.runs.folder import format_path
from fedrun.runs.storage import is_intact_archive, read_json, write_json, writing
from fedrun.support import console, usercode

_RESUME = "Resume the run to restore it."


class StoredRun:
    """A run's folder, opened to predict with its models or to export them."""

    def __init__(self, folder: Path) -> None:
        record = run_folder.read_record(folder)
        if record is None:
            job = min(folder.glob(f"*/{run_folder.RECORD}"), default=None)
            hint = f" It is a sweep's; name one of its jobs, such as {job.parent}." if job else ""
            raise UsageError(f"{format_path(folder)} is not a run's folder.{hint}")
        self.folder = folder.resolve()
        self.record = record
        self.workdir = Path(record["workdir"])
        self.head_name: str = record["head"]
        settings = values.parse(record["settings"])
        self.settings = migrations.settings_for_stored_run(settings, self.folder, record)
        if (status := record["status"]) != "finished":
            console.warn(f"{format_path(folder)} is {status}, at round {record['round']}.")

    @cached_property
    def preparation(self) -> Preparation:
        stored = migrations.read_preparation(self.folder, self.record, _RESUME)
        preparation = Preparation.restore(stored)
        step = preparation.find(TokenIds)
        if step and isinstance(step.tokenizer, PretrainedTokenizer):
            source = self.settings.model.source
            local = self.workdir / source  # A folder is relative to where the run began.
            source = str(local) if local.is_dir() else source
            step.tokenizer = replace(step.tokenizer, source=source)
        return preparation

    def model(self, client: str | None = None, best: bool = False) -> nn.Module:
        with run_folder.working_in(self.workdir), process.restore_global_state():
            number = self._client_number(client)
            module = self._build_module()
            module.load_state_dict(self._read_weights(best))
            personal = None if number is None else self._personal_model(module, number)
            if personal:
                if best:
                    raise UsageError("The clients' own models are kept for the last round only.")
                tensors = Layout(module).views(personal.weights) | personal.buffers
                with torch.no_grad():
                    for name, tensor in [*module.named_parameters(), *module.named_buffers()]:
                        if name in tensors:
                            tensor.copy_(tensors[name])
        self.settings.model_hooks.finish_module(module, self.preparation)
        if scaling := self.preparation.find(TargetScaling):
            module.register_forward_hook(scaling.unscale_outputs)
        return module.eval()

    def algorithm_and_state(self) -> tuple[Algorithm, State]:
        """Return the run's algorithm, and its last state without that of the clients."""
        with run_folder.working_in(self.workdir), process.restore_global_state():
            algorithm = build.build(self.settings.algo, Algorithm, settings=self.settings)
            stored: dict[str, Any] = self._checkpoint_state | {"clients": {}}
            return algorithm, self._set_up(algorithm, self._build_module(), stored)

    @torch.no_grad()
    def finish_weights(self, draws: torch.Tensor) -> None:
        """Convert each row of flat weights in place, as `model` converts the trained ones."""
        with run_folder.working_in(self.workdir), process.restore_global_state():
            module = self._build_module()
        parameters, layout = dict(module.named_parameters()), Layout(module)
        for weights in draws:
            for name, view in layout.views(weights).items():
                parameters[name].copy_(view)
            self.settings.model_hooks.finish_module(module, self.preparation)
            weights.copy_(layout.flatten(parameters))

    def predictor(self) -> Callable[..., Predictions]:
        """Return the task's `predict`. A user's task is imported only if it defines that hook."""
        task = self.predicting_task()
        return task.predict if task else predict_outputs

    def predicting_task(self) -> Task | None:
        """Return the task that says what the model's outputs mean, or None if there is none."""
        if self.record["predicts_as"] == "any":
            return None
        return self.task(is_built_in=self.record["predicts_as"] == "auto")

    def task(self, is_built_in: bool = False) -> Task:
        """Build the run's task or, with `is_built_in`, the built-in one for the run's data."""
        choice = self.settings.task
        if is_built_in or choice.name == "auto":
            choice = Choice("task", self.preparation.task)
        with run_folder.working_in(self.workdir), process.restore_global_state():
            return build_task(choice)

    def state_dict(self, client: str | None, best: bool) -> dict[str, Any]:
        """Return a model's weights. Those of the global model need none of the user's code."""
        if self._client_number(client) is None:
            return self._read_weights(best)
        return self.model(client, best).state_dict()

    def site_of(self, client: str | None) -> str | None:
        """Return the data's own name for a client. Client 1 of a partition is not site 1."""
        return None if self.preparation.clients is None else client

    @property
    def takes_ids(self) -> bool:
        preparation = self.preparation
        return bool((self.record["takes_ids"] or preparation.tokenizer) and preparation.tokens)

    def export(
        self, folder: Path, client: str | None = None, best: bool = False, merge: bool = True
    ) -> None:
        module = self.model(client, best)
        with writing(folder), run_folder.working_in(self.workdir):
            self.settings.model_hooks.export(self, module, folder, merge)

    def _client_number(self, client: str | None) -> int | None:
        if client is None and not self.record["keeps_parameters"]:
            return None
        names = self.preparation.clients or [*map(str, range(self.record["clients"]))]
        if client is None:
            raise UsageError(
                f"Part of {format_path(self.folder)}'s model stays with the clients, so there is "
                f"no global one. Name a client: {', '.join(names[:20])}."
            )
        if client not in names:
            raise UsageError(
                f"No client '{client}' has trained in {format_path(self.folder)}."
                f"{did_you_mean(client, names)} The clients: {', '.join(names[:20])}."
            )
        return names.index(client)

    def _build_module(self) -> nn.Module:
        settings, preparation = self.settings, self.preparation
        if not settings.model.is_built_in:
            stored = read_json(self.folder / run_folder.CODE, _RESUME)["sources"]
            now = usercode.sources(settings.model.target)
            if any(stored.get(name, text) != text for name, text in now.items()):
                console.warn(f"The code of {settings.model.target} has changed since the run.")
        model_files = settings.model_hooks.fingerprint_files(settings, preparation)
        if model_files != self.record["data"].get(MODEL_FILES):
            source = settings.model.source
            raise UsageError(f"model.source={source} has changed since the run. Restore its files.")
        module = build_model(settings, preparation, self.record["model_seed"])
        return module.double() if settings.precision == "fp64" else module.float()

    def _read_weights(self, best: bool) -> dict[str, Any]:
        path = self.folder / (run_folder.BEST if best else run_folder.MODEL)
        if best and not path.exists() and self.record["best_round"] is None:
            raise UsageError(
                f"{format_path(self.folder)} has no {path.name}, which needs a validation split "
                "and a global model. Train with data.val_fraction."
            )
        if not is_intact_archive(path):
            raise UsageError(f"{format_path(path)} is damaged or missing. {_RESUME}")
        return torch.load(path, "cpu", weights_only=True)

    @cached_property
    def _checkpoint_state(self) -> dict[str, Any]:
        name = format_path(self.folder)
        with console.quiet(warnings=False):
            loaded = checkpoint.load(self.folder)[0]
        if loaded is None:
            raise UsageError(
                f"{name} has no checkpoint, which holds clients' models and posteriors."
            )
        if loaded.state["round"] < self.record["round"]:
            raise UsageError(
                f"The checkpoint of round {self.record['round']} is damaged or missing in {name}, "
                "and it holds clients' models and posteriors. Resume the run to restore them."
            )
        return loaded.state

    def _personal_model(self, module: nn.Module, client: int) -> ClientModel | None:
        algorithm = build.build(self.settings.algo, Algorithm, settings=self.settings)
        if needs_training_rows(self.settings, algorithm):
            return self._model_from_training_rows(client)
        if not has_personal_models(algorithm):
            return None
        state = self._set_up(algorithm, module, self._state_of_client(client))
        chosen = algorithm.local_parameters(module, self.record["head"])
        return personal_model(algorithm, LocalParameters(module, chosen), state, client)

    def _set_up(self, algorithm: Algorithm, module: nn.Module, stored: dict[str, Any]) -> State:
        """Set the algorithm up as the run did, and return the stored state for this module."""
        setup = make_setup(
            self.settings,
            self.preparation,
            module,
            head=self.head_name,
            classes=self.record["outputs"],
            clients=self.record["clients"],
            has_server_rows=self.record["has_server_rows"],
        )
        algorithm.set_up(setup)
        layout, dtype = Layout(module), next(module.parameters()).dtype
        return State.from_checkpoint(stored, layout, torch.device("cpu"), dtype)

    def _model_from_training_rows(self, client: int) -> ClientModel:
        settings = self.settings
        try:
            hardware.find_resources(settings)
        except UsageError:  # This machine lacks the run's device or precision.
            precision: Any = "fp64" if settings.precision == "fp64" else "fp32"
            settings = replace(settings, device="cpu", precision=precision)
        experiment = Experiment(settings, self.record["model_seed"])
        start.check_inputs(self.folder, self.record, experiment)
        resources = hardware.find_resources(settings)
        with start_engine(experiment, resources, Ranks(), self._state_of_client(client)) as engine:
            [(_, model)] = engine.personal.for_clients(engine.state, [client])
        return model

    def _state_of_client(self, client: int) -> dict[str, Any]:
        states = self._checkpoint_state["clients"]
        kept = {client: states[client]} if client in states else {}
        return self._checkpoint_state | {"clients": kept}


def save_adapter(folder: Path) -> None:
    StoredRun(folder).export(folder / run_folder.ADAPTER, merge=False)
    record, checksums = read_json(folder / run_folder.RECORD), run_folder.adapter_checksums(folder)
    write_json(folder / run_folder.RECORD, record | {"adapter": checksums})
