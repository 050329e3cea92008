"""LIBSVM's sparse rows, each a label and INDEX:VALUE pairs."""

import io
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from fedrun.config.schema import Data
from fedrun.data.examples import Examples, Matrix, Source, numbered
from fedrun.data.io import cache, files
from fedrun.data.prepare import labels
from fedrun.data.sheets.labelled import top_tags
from fedrun.errors import UsageError


def libsvm(config: Data) -> Source:
    paths, warnings = files.given_files(config)
    found = cache.cached(
        "libsvm", [cache.content(paths), config.task], lambda: _parsed(paths, config), paths
    )
    names, client = numbered(np.repeat(files.names_of(paths), found["rows"]))
    has_clients = not Path(str(config.path)).is_file()
    is_tagged = found["task"] == "multilabel"
    return Source(
        found["task"],
        found["labels"],
        Examples(found["x"], found["y"], client if has_clients else None),
        fits=[top_tags(found["labels"], config)] if is_tagged else [],
        client_names={"train": names} if has_clients else {},
        preparation={"first_index": found["first_index"]},
        warnings=warnings,
    )


def rows_of(path: Path) -> tuple[Matrix, list[tuple[float, ...]]]:
    """The features, each in the column of its index, and each row's labels."""
    from sklearn.datasets import load_svmlight_file

    with files.reading(path, "LIBSVM's format", OverflowError):
        content = files.unpacked_content(path)[1].removeprefix(b"\xef\xbb\xbf")
        x, y = load_svmlight_file(io.BytesIO(content), multilabel=True, zero_based=True)
        if not y:
            raise ValueError("it has no rows")
        if not np.isfinite(np.concatenate([x.data, *y])).all():
            raise ValueError("it holds values that are not finite")
    return sparse.csr_array(x), y


def _parsed(paths: list[Path], config: Data) -> dict[str, Any]:
    xs, ys = zip(*map(rows_of, paths), strict=True)
    for x in xs:
        x.resize(x.shape[0], max(own.shape[1] for own in xs))
    x, rows = sparse.vstack(xs, format="csr"), [row for own in ys for row in own]
    if not x.nnz:
        raise UsageError(f"{config.path} holds no INDEX:VALUE pairs. Try data=table.")
    first = min(1, int(x.indices.min()))
    found = {"x": x[:, first:], "first_index": first, "rows": [*map(len, ys)]}
    if config.task != "multilabel" and all(len(row) == 1 for row in rows):
        task, names, y = labels.encode(np.array(rows), config.task, f"{config.path}: the label")
        return found | {"task": task, "labels": names, "y": y}
    if config.task not in ("auto", "multilabel"):
        raise UsageError(f"{config.path} has rows without exactly one label. Drop data.task.")
    names, counts = labels.count_all([[f"{tag:.15g}" for tag in row] for row in rows])
    return found | {"task": "multilabel", "labels": names, "y": counts.sign()}
