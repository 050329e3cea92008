"""Save a Dataset's items as the .npz file that `evaluate` reads."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from torch.utils.data import default_collate

from fedrun.errors import UsageError
from fedrun.runs.stored_run import StoredRun


@contextmanager
def saved_as_file(dataset: Any, run: Path) -> Iterator[Path]:
    """The items must be (inputs, target) pairs or dicts, all of one shape, and fit into memory."""
    try:
        batch = default_collate([dataset[row] for row in range(len(dataset))])
        inputs, arrays = (batch, {}) if isinstance(batch, Mapping) else (batch[0], {"y": batch[1]})
        if isinstance(inputs, Mapping):
            if (labels := inputs.get("label", inputs.get("labels"))) is not None:
                arrays.setdefault("y", labels)
            key = StoredRun(run).preparation.file_format.item_key
            arrays |= {"x" if name == key else name: values for name, values in inputs.items()}
        elif isinstance(inputs, list):
            arrays |= {f"arr_{number}": values for number, values in enumerate(inputs)}
        else:
            arrays["x"] = inputs
        saved: dict[str, Any] = {name: np.asarray(values) for name, values in arrays.items()}
    except (IndexError, RuntimeError, TypeError, ValueError) as error:
        raise UsageError(
            f"evaluate takes a file, or a Dataset of pairs or dicts that have one shape: {error}"
        ) from None
    with TemporaryDirectory() as folder:
        np.savez(path := Path(folder, "dataset.npz"), **saved)
        yield path
