"""Start a model from the checkpoint that model.weights names."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fedrun.errors import UsageError
from fedrun.support import console

_WRAPPING_KEYS = ("state_dict", "model_state_dict", "model")  # as training scripts save them


def load_weights(module: nn.Module, path: Path, outputs: int) -> None:
    """Copy the file's tensors into the module. A head for other classes keeps its random start."""
    saved, current = _read(path), module.state_dict()
    for prefix in ("_orig_mod.", "module."):  # `torch.compile` and `DataParallel` add these.
        if saved.keys() != current.keys() and all(name.startswith(prefix) for name in saved):
            saved = {name.removeprefix(prefix): tensor for name, tensor in saved.items()}
    # Checkpoints from before PyTorch 0.4.1, such as some of torchvision's, lack these counters.
    saved = {name: current[name] for name in current if "num_batches_tracked" in name} | saved
    problems = [f"it lacks {name}" for name in current if name not in saved]
    problems += [f"the model has no {name}" for name in saved if name not in current]
    new_head = []
    for name, tensor in current.items():
        if name in saved and not is_lazy(tensor) and saved[name].shape != tensor.shape:
            theirs, ours = list(saved[name].shape), list(tensor.shape)
            if ours[:1] == [outputs] and ours[1:] == theirs[1:]:
                new_head.append(name)
            else:
                problems.append(f"its {name} is {theirs}, and the model's is {ours}")
    if problems:
        more = f"; and {len(problems) - 5:,} more" if len(problems) > 5 else ""
        raise UsageError(
            f"model.weights={path} does not fit the model: {'; '.join(problems[:5])}{more}."
        )
    if new_head:
        names = ", ".join(new_head)
        console.warn(f"model.weights={path} has other classes, so these start anew: {names}.")
    module.load_state_dict(saved | {name: current[name] for name in new_head})


def _read(path: Path) -> dict[str, Tensor]:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    if not path.is_file():
        raise UsageError(f"model.weights={path}: there is no such file.")
    is_safetensors = path.suffix.lower() == ".safetensors"
    saved: Any
    try:
        saved = load_file(path) if is_safetensors else torch.load(path, "cpu", weights_only=True)
    except (pickle.UnpicklingError, SafetensorError, RuntimeError, EOFError, OSError, LookupError):
        saved = None
    if isinstance(saved, Mapping):
        saved = next((saved[k] for k in _WRAPPING_KEYS if isinstance(saved.get(k), Mapping)), saved)
    if not isinstance(saved, Mapping) or not all(isinstance(v, Tensor) for v in saved.values()):
        raise UsageError(
            f"model.weights={path} is damaged, or is neither a state_dict nor a safetensors file. "
            "Save it with torch.save(model.state_dict(), file). A pickled model is never opened, "
            "because it could run code."
        )
    return dict(saved)
