"""Load the models of a stored run. Most of them do not need the run's data."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fedrun.config import values
from fedrun.config.schema import Settings
from fedrun.contracts.algorithm import Algorithm
from fedrun.contracts.model import MODEL_FILES
from fedrun.data.prepare.preparation import Preparation
from fedrun.data.prepare.scaling import TargetScaling
from fedrun.data.prepare.sequences import TokenIds
from fedrun.data.prepare.tokenizers import PretrainedTokenizer
from fedrun.engine.local.local_parameters import LocalParameters
from fedrun.engine.machine import hardware, process
from fedrun.engine.machine.ranks import Ranks
from fedrun.engine.network.layout import Layout
from fedrun.engine.scoring.personal import ClientModel, has_personal_models, personal_model
from fedrun.engine.setup.engine import start_engine
from fedrun.engine.setup.experiment import Experiment, build_model
from fedrun.engine.state import State
from fedrun.errors import UsageError, did_you_mean
from fedrun.parts import build
from fedrun.runs import checkpoint, migrations, start
from fedrun.runs import folder as run_folder
from fedrun.runs.folder import Job, format_path
from fedrun.runs.storage import is_intact_archive, read_json, write_json, writing
from fedrun.support import console, usercode

_RESUME = "Resume the run to restore it."


class StoredRun:
    """A run's folder, opened to predict with its models or to export them."""

    def __init__(self, folder: Path) -> None:
        record = run_folder.read_record(folder)
        if record is None:
            is_sweep = (folder / run_folder.MANIFEST).exists()
            hint = " It is a sweep's; name one of its jobs." if is_sweep else ""
            raise UsageError(f"{format_path(folder)} is not a run's folder.{hint}")
        self.folder = folder.resolve()
        self._record = record
        self._job = Job(self.folder, values.parse(record["settings"]), [], Path(record["workdir"]))
        self.settings = migrations.settings_for_stored_run(self._job, record)
        if record["status"] != "finished":
            console.warn(
                f"{format_path(folder)} is {record['status']}, at round {record['round']}."
            )

    @cached_property
    def preparation(self) -> Preparation:
        stored = migrations.read_preparation(self.folder, self._record, _RESUME)
        preparation = Preparation.restore(stored)
        step = preparation.find(TokenIds)
        if step and isinstance(step.tokenizer, PretrainedTokenizer):
            source = self.settings.model.source
            local = self._job.workdir / source  # A folder is relative to where the run began.
            source = str(local) if local.is_dir() else source
            step.tokenizer = replace(step.tokenizer, source=source)
        return preparation

    @property
    def has_global_model(self) -> bool:
        return not self._record.get("keeps_parameters")

    def model(self, client: str | None = None, best: bool = False) -> nn.Module:
        """Load the global model, or the client's personal model if the run has such models."""
        if client is None and not self.has_global_model:
            raise UsageError(
                f"Part of {format_path(self.folder)}'s model stays with the clients, so there is "
                f"no global one. Name a client: {', '.join(self._client_names[:20])}."
            )
        with run_folder.working_in(self._job.workdir), process.restore_global_state():
            number = None if client is None else self._client_number(client)
            module = self._build_module()
            module.load_state_dict(
                self._read_weights(run_folder.BEST if best else run_folder.MODEL)
            )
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

    @property
    def takes_ids(self) -> bool:
        return bool(self._record.get("takes_ids")) or self.preparation.tokenizer is not None

    def export(
        self, folder: Path, client: str | None = None, best: bool = False, merge: bool = True
    ) -> None:
        """Write the model in the format of the library that it came from."""
        module = self.model(client, best)
        with writing(folder), run_folder.working_in(self._job.workdir):
            self.settings.model_hooks.export(self, module, folder, merge)

    @property
    def head_name(self) -> str:
        return self._record["head"]

    @property
    def has_named_clients(self) -> bool:
        """Whether the data names the clients. A partition's numbers mean nothing in the data."""
        return self.preparation.clients is not None

    @property
    def data_path(self) -> Path | None:
        """The file, folder or glob that the run was trained on."""
        path = self.settings.data.path
        return self._job.workdir / path if path else None

    @property
    def _client_names(self) -> list[str]:
        count = self._record.get("clients") or self.settings.partition.clients
        return self.preparation.clients or [*map(str, range(count))]

    def _client_number(self, client: str) -> int:
        names = self._client_names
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
        if model_files != self._record["data"].get(MODEL_FILES):
            source = settings.model.source
            raise UsageError(f"model.source={source} has changed since the run. Restore its files.")
        module = build_model(settings, preparation, start.model_seed(self._job, self._record))
        return module.double() if settings.precision == "fp64" else module.float()

    def _read_weights(self, name: str) -> dict[str, Any]:
        path = self.folder / name
        if name == run_folder.BEST and not path.exists() and self._record.get("best_round") is None:
            raise UsageError(
                f"{format_path(self.folder)} has no {name}, which needs a validation split and a "
                "global model. Train with data.val_fraction."
            )
        if not is_intact_archive(path):
            raise UsageError(f"{format_path(path)} is damaged or missing. {_RESUME}")
        return torch.load(path, "cpu", weights_only=True)

    @cached_property
    def _checkpoint_state(self) -> dict[str, Any]:
        with console.quiet(warnings=False):
            loaded = checkpoint.load(self.folder)[0]
        if loaded is None:
            raise UsageError(
                f"{format_path(self.folder)} has no checkpoint, which holds clients' models."
            )
        if loaded.state["round"] < self._record["round"]:
            raise UsageError(
                f"The clients' models of round {self._record['round']} are damaged or missing in "
                f"{format_path(self.folder)}. Resume the run to restore them."
            )
        return loaded.state

    def _personal_model(self, module: nn.Module, client: int) -> ClientModel | None:
        if self.settings.eval.finetune_epochs:
            return self._fine_tune(client)
        algorithm = build.build(self.settings.algo, Algorithm, settings=self.settings)
        if not has_personal_models(algorithm):
            return None
        layout, dtype = Layout(module), next(module.parameters()).dtype
        state = State.from_checkpoint(
            self._state_of_client(client), layout, torch.device("cpu"), dtype
        )
        chosen = algorithm.local_parameters(module, self._record["head"])
        return personal_model(algorithm, LocalParameters(module, chosen), state, client)

    def _fine_tune(self, client: int) -> ClientModel:
        """Fine-tune the client's model again on its training rows, because it is not stored."""
        settings = _for_this_machine(self.settings)
        experiment = Experiment(settings, start.model_seed(self._job, self._record))
        start.check_inputs(self._job, self._record, experiment)
        resources = hardware.find_resources(settings)
        with start_engine(experiment, resources, Ranks(), self._state_of_client(client)) as engine:
            [(_, model)] = engine.personal.for_clients(engine.state, [client])
        return model

    def _state_of_client(self, client: int) -> dict[str, Any]:
        """Return the checkpoint's state without the other clients' states."""
        states = self._checkpoint_state["clients"]
        kept = {client: states[client]} if client in states else {}
        return self._checkpoint_state | {"clients": kept}


def _for_this_machine(settings: Settings) -> Settings:
    """Return the settings, changed to the CPU if this machine lacks their device or precision."""
    try:
        hardware.find_resources(settings)
    except UsageError:
        precision: Any = "fp64" if settings.precision == "fp64" else "fp32"
        return replace(settings, device="cpu", precision=precision)
    return settings


def save_adapter(folder: Path) -> None:
    """Write a finished LoRA run's global adapter, which is small, into the run's folder."""
    StoredRun(folder).export(folder / run_folder.ADAPTER, merge=False)
    record, checksums = read_json(folder / run_folder.RECORD), run_folder.adapter_checksums(folder)
    write_json(folder / run_folder.RECORD, record | {"adapter": checksums})
