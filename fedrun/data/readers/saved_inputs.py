"""Read arrays that hold only inputs, for `fedrun predict`."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedrun.data.io import files
from fedrun.data.io.array_files import load_npz
from fedrun.errors import UsageError
from fedrun.support import trees
from fedrun.support.trees import Tree

# The usual names of the rows' array, and of the array that then holds their labels.
LABELS_BY_INPUTS = {"x": "y", "x_test": "y_test", "X_test": "y_test", "test_images": "test_labels"}


def load_array(path: Path) -> np.ndarray:
    if path.suffix.lower() == ".npy":
        with files.reading(path, "an array of numbers"):
            return np.load(path)
    saved = load_npz(path)
    names = [name for name in LABELS_BY_INPUTS if name in saved][:1] or list(saved)
    if len(names) != 1:
        raise UsageError(f"{path} holds {', '.join(saved)}. Save the rows to predict as x.")
    return saved[names[0]]


def read(path: Path, form: str | list[str] | dict[str, str]) -> Tree:
    """Read the inputs of a model that was trained on a Dataset.

    `form` describes each tensor in a batch of one item, as "float32[1, 3, 32, 32]" does.
    """
    suffix = path.suffix.lower()
    saved: dict[str, Any] = {}
    if isinstance(form, str):
        expected = {"x": form}
        saved = {"x": load_array(path)} if suffix in (".npy", ".npz") else {}
    else:
        saved = load_npz(path) if suffix == ".npz" else {}
        in_order = [name for name in saved if name != "y" or len(saved) == len(form)]
        if len(in_order) != len(form):
            in_order = [f"arr_{n}" for n in range(len(form))]
        expected = form if isinstance(form, dict) else dict(zip(in_order, form, strict=True))

    fits = all(name in saved and _fits(saved[name], text) for name, text in expected.items())
    if not fits or len({len(saved[name]) for name in expected}) > 1:
        raise UsageError(
            f"{path} holds {trees.describe(saved) if saved else 'no arrays'}. This run read a "
            "Dataset, so give an .npz file with the model's inputs, after your transforms. For one "
            f"row, they are {', '.join(f'{name}: {text}' for name, text in expected.items())}."
        )
    tensors = {name: torch.tensor(saved[name]) for name in expected}
    for name, text in expected.items():
        if not tensors[name].is_floating_point():  # Floats take the run's precision later.
            tensors[name] = tensors[name].to(getattr(torch, text.partition("[")[0]))
    if isinstance(form, dict):
        return tensors
    return tensors["x"] if isinstance(form, str) else list(tensors.values())


def _fits(array: np.ndarray, described: str) -> bool:
    """Compare the number of axes and the kind of number. Their lengths may vary between items."""
    kinds = "f" if "float" in described else "biu"
    has_axes = "[" in described and array.ndim == described.count(",") + 1
    return has_axes and len(array) > 0 and array.dtype.kind in kinds
