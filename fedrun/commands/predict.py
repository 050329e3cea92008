"""`fedrun predict` applies a stored run's model to the rows of a new file."""

import glob
import sys
from pathlib import Path
from typing import Any

import numpy as np

from fedrun.data.new_rows import read_new_rows
from fedrun.errors import UsageError
from fedrun.runs import corrections, new_inputs
from fedrun.runs.folder import CLIENT_SCORES
from fedrun.runs.predictions import predict_by_owner
from fedrun.runs.spread import PosteriorPredictor
from fedrun.runs.storage import write_atomically
from fedrun.runs.stored_run import StoredRun
from fedrun.support import console
from fedrun.support.spreadsheet import as_csv


def predict(
    run: Path,
    file: Path,
    settings: list[str],
    output: Path | None,
    client: str | None,
    best: bool,
    samples: int | None,
) -> None:
    if samples and best:
        raise UsageError("The posterior is kept for the last round only. Drop --best.")
    options = new_inputs.data_options("predict", settings, new_inputs.READING_SETTINGS)
    with console.quiet():  # Standard output is for the predictions.
        trained = StoredRun(run)
        corrections.warn_of_faults(corrections.find_faults(run, trained.record))
        if output:
            _check_output(output, file, trained)
        posterior = None if samples is None else PosteriorPredictor(trained, samples)

        preparation = trained.preparation
        site = trained.site_of(client)
        rows = read_new_rows(file, trained.settings.data, options, preparation, site)
        x = preparation.transform(rows.examples).x
        new_inputs.check_token_ids(trained, x, file)

        owners = new_inputs.find_owners(trained, rows, client)
        has_model = owners != ""
        if rows.has_window is not None:
            owners[~rows.has_window] = ""
            if early := np.count_nonzero(~rows.has_window):
                console.warn(f"{file}: {early:,} rows end no whole window, and get no prediction.")
        predictions = predict_by_owner(trained, x, owners, best, posterior)

    if not has_model.any():
        raise UsageError(f"No row of {file} names a client. Choose one with --client.")
    if not has_model.all():
        console.warn(f"{file}: {(~has_model).sum():,} rows name no client, and get no prediction.")
    copied = {f"input_{k}" if k in predictions else k: v for k, v in rows.other_columns.items()}
    if output and output.suffix.lower() == ".npz":
        arrays: Any = {name: np.array(column) for name, column in (copied | predictions).items()}
        write_atomically(output, lambda opened: np.savez(opened, **arrays))
        return
    flat = _one_number_per_column(predictions)
    columns = {f"input_{k}" if k in flat else k: v for k, v in copied.items()} | flat
    text = as_csv([list(columns), *zip(*columns.values(), strict=True)])
    if output:
        write_atomically(output, text)
    else:
        sys.stdout.write(text)


def _check_output(output: Path, file: Path, trained: StoredRun) -> None:
    target, config = output.resolve(), trained.settings.data
    read = [config.path, config.test_path, config.val_path] if config.is_built_in else [config.path]
    if _is_part_of(target, file.resolve()):
        raise UsageError(f"--output {output} would replace a file that is read. Choose another.")
    is_table = trained.preparation.file_format.label_column is not None
    if any(_would_change_data(target, trained.workdir / data, is_table) for data in read if data):
        raise UsageError(
            f"--output {output} would change the data that the run was trained on. Choose another."
        )
    if _is_part_of(target, trained.folder) or target == trained.folder / CLIENT_SCORES:
        raise UsageError(f"--output {output} would replace a file of the run. Choose another.")


def _is_part_of(target: Path, path: Path) -> bool:
    """Return whether writing `target` would overwrite `path`, or a file in it other than a CSV."""
    is_other_file = target.exists() and target.suffix.lower() != ".csv"
    return target == path or (target.is_relative_to(path) and is_other_file)


def _would_change_data(target: Path, data: Path, is_table: bool) -> bool:
    if not data.exists() and glob.has_magic(str(data)):
        matches = glob.glob(str(data), recursive=True)  # noqa: PTH207
        return target in {Path(match).resolve() for match in matches} or target.match(str(data))
    # In a folder of tables, a new file would be one more client.
    is_client = is_table and target.parent == data.resolve()
    return is_client or _is_part_of(target, data.resolve())


def _one_number_per_column(predictions: dict[str, list[Any]]) -> dict[str, list[Any]]:
    """Spread each row's array over the columns NAME_1, NAME_2 and so on."""
    columns: dict[str, list[Any]] = {}
    for name, column in predictions.items():
        rows = [
            np.ravel(x).tolist() if isinstance(x, np.ndarray | np.generic) else [x] for x in column
        ]
        width = max(map(len, rows))
        names = [f"{name}_{number + 1}" for number in range(width)] if width > 1 else [name]
        filled = (row + [""] * (width - len(row)) for row in rows)
        columns |= dict(zip(names, map(list, zip(*filled, strict=True)), strict=True))
    return columns
