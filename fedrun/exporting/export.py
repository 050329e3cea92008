"""Write a model to a new folder: as ONNX, as safetensors, or in the form of its own library."""

from pathlib import Path

import safetensors.torch
import torch

from fedrun.contracts.model import ModelHooks
from fedrun.errors import UsageError, require
from fedrun.parts.hooks import overrides
from fedrun.runs import corrections
from fedrun.runs.folder import PREPARATION
from fedrun.runs.storage import write_atomically, write_json, writing
from fedrun.runs.stored_run import StoredRun


def export(run: Path, folder: Path, form: str | None, client: str | None, best: bool) -> list[str]:
    """Return lines that tell the user what the files take and give."""
    if form not in (None, "onnx", "safetensors"):
        raise UsageError(f"The format {form} must be onnx or safetensors.")
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UsageError(f"{folder} is not an empty folder. Choose another.")
    trained, folder = StoredRun(run), folder.resolve()
    corrections.warn_of_faults(corrections.find_faults(run, trained.record))
    if form == "onnx":
        require("--format onnx", "onnx", "onnx", "onnxscript", "onnxruntime")
        from fedrun.exporting import onnx_model

        model = onnx_model.convert(trained, client, best)
        _write(folder / "model.onnx", model.SerializeToString())
        return onnx_model.describe(model)
    # A library's form holds safetensors too, and the frozen weights that model.pt lacks.
    if form is None or overrides(trained.settings.model_hooks, ModelHooks, "export"):
        trained.export(folder, client, best)
        return []
    tensors = {
        name: value.to_dense().clone(
            memory_format=torch.contiguous_format
        )  # None may share memory.
        for name, value in trained.state_dict(client, best).items()
    }
    preparation = trained.preparation.stored()
    _write(folder / "model.safetensors", safetensors.torch.save(tensors, {"format": "pt"}))
    write_json(folder / PREPARATION, preparation)
    return [f"{len(tensors):,} tensors. {PREPARATION} says how the inputs were prepared."]


def _write(path: Path, content: bytes) -> None:
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, lambda file: file.write(content))
