"""Read LIBSVM's sparse format, in which each row is a label and INDEX:VALUE pairs."""

import io
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from fedrun.config.schema import Data
from fedrun.data.examples import FileFormat, Matrix, Source
from fedrun.data.io import cache, files
from fedrun.data.io.data_files import find_data_files
from fedrun.data.prepare import labels
from fedrun.data.prepare.targets import FrequentTags
from fedrun.data.rows_by_split import divide_by_split, number_optional_clients, number_splits
from fedrun.errors import UsageError


def libsvm(config: Data) -> Source:
    found = find_data_files(config)
    paths, warnings = found.paths, found.warnings
    key = [cache.hash_files(paths), config.task]
    parsed = cache.cached("libsvm", key, lambda: _parse(paths, config), paths)
    owners = number_optional_clients(np.repeat(found.clients, parsed["rows"]))
    split = np.repeat(number_splits(found.splits), parsed["rows"])
    task, classes = parsed["task"], parsed["labels"]
    splits = divide_by_split(parsed["x"], parsed["y"], split, *owners)
    steps = [FrequentTags(classes, config)] if task == "multilabel" else []
    file_format = FileFormat(first_index=parsed["first_index"])
    return Source(task, classes, **splits, steps=steps, file_format=file_format, warnings=warnings)


def read_rows(path: Path) -> tuple[Matrix, list[tuple[float, ...]]]:
    """Return the features, each in the column of its index, and each row's labels."""
    from sklearn.datasets import load_svmlight_file

    with files.reading(path, "LIBSVM's format", OverflowError):
        # The parser takes bytes without a byte-order mark. A comment may be in any encoding.
        content = files.read_decompressed(path)[1].decode("utf-8-sig", "replace").encode()
        x, y = load_svmlight_file(io.BytesIO(content), multilabel=True, zero_based=True)
        if not y:
            raise ValueError("it has no rows")
        if not np.isfinite(np.concatenate([x.data, *y])).all():
            raise ValueError("it holds values that are not finite")
    return sparse.csr_array(x), y


def _parse(paths: list[Path], config: Data) -> dict[str, Any]:
    xs, ys = zip(*map(read_rows, paths), strict=True)
    width = max(x.shape[1] for x in xs)
    for x in xs:
        x.resize(x.shape[0], width)
    x = sparse.vstack(xs, format="csr")
    rows = [row for of_file in ys for row in of_file]
    if not x.nnz:
        raise UsageError(f"{config.path} holds no INDEX:VALUE pairs. Try data=table.")
    first = min(1, int(x.indices.min()))
    parsed = {"x": x[:, first:], "first_index": first, "rows": [*map(len, ys)]}
    if config.task != "multilabel" and all(len(row) == 1 for row in rows):
        where = f"{config.path}: the label"
        task, names, y = labels.encode_labels(np.array(rows), config.task, where)
        return parsed | {"task": task, "labels": names, "y": y}
    if config.task not in ("auto", "multilabel"):
        raise UsageError(f"{config.path} has rows without exactly one label. Drop data.task.")
    names, counts = labels.count_all([[f"{tag:.15g}" for tag in row] for row in rows])
    return parsed | {"task": "multilabel", "labels": names, "y": counts.sign()}
