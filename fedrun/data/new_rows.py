"""Rows that a run has not seen, taken through that run's own preparation."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from fedrun.config.schema import Data
from fedrun.data import files, labels, pixels, sequences, tokenizers, words
from fedrun.data.examples import Matrix, numbered, shaped
from fedrun.data.for_pretrained import as_bytes
from fedrun.data.readers import arrays, libsvm, text
from fedrun.data.readers.images import images_below
from fedrun.data.sheets import scaling
from fedrun.data.sheets.columns import Column, ColumnReader, matrix
from fedrun.data.sheets.findings import Findings
from fedrun.data.sheets.formats import read_sheet
from fedrun.data.sheets.labelled import client_ids
from fedrun.data.sheets.sheet import MISSING, Sheet, among, folded, names_in
from fedrun.errors import UsageError
from fedrun.support import console

Preparation = dict[str, Any]
_ROW_NAMES = ["x", "x_test", "test_images"]


@dataclass(frozen=True)
class NewRows:
    x: Matrix  # as the run stores its examples
    others: dict[str, list[str]] = field(default_factory=dict)  # the columns that are no input
    clients: list[str] | None = None  # of each row, if the file or the user names them


def read(path: Path, config: Data, preparation: Preparation, client: str | None) -> NewRows:
    if not path.exists():
        raise UsageError(f"{path} does not exist.")
    if {"features", "vocabulary", "tokenizer"} & preparation.keys():
        return _from_sheet(path, config, preparation, client)
    if "first_index" in preparation:
        x = libsvm.rows_of(path)[0][:, preparation["first_index"] :]
        x.resize(x.shape[0], *preparation["input_shape"])  # Features that are new have no weight.
        rows = NewRows(x)
    elif path.suffix.lower() in (".npz", ".npy"):
        rows = NewRows(_from_array(path, config, preparation))
    elif "images" in preparation:
        rows = _from_images(path, config, preparation)
    else:
        raise UsageError(f"{path} must be an .npy file, or an .npz file with the rows as x.")
    _check_form(path, rows.x, preparation)
    return replace(rows, clients=None if client is None else [client] * rows.x.shape[0])


def _from_array(path: Path, config: Data, preparation: Preparation) -> Matrix:
    x = arrays.features_of(_saved_rows(path), str(path), config.shape)
    is_of_floats = "pretrained" in preparation and x.dtype != np.uint8
    return x if not is_of_floats or (images := as_bytes(x)) is None else images


def _saved_rows(path: Path) -> np.ndarray:
    if path.suffix.lower() == ".npy":
        with files.reading(path, "an array of numbers"):
            return np.load(path)
    saved = arrays.saved_arrays(path)
    names = [name for name in _ROW_NAMES if name in saved][:1] or list(saved)
    if len(names) != 1:
        raise UsageError(f"{path} holds {', '.join(saved)}. Save the rows to predict as x.")
    return saved[names[0]]


def _from_images(path: Path, config: Data, preparation: Preparation) -> NewRows:
    paths = images_below(path)
    if not paths:
        raise UsageError(f"{path} is no image, and no folder with images.")
    x = pixels.decode(paths, path, config.image_size, preparation.get("bits", 16))
    if x.shape[-1] == 1 and preparation["stored_shape"][-1] == 3:
        x = x.repeat(3, axis=-1)
    names = [str(own.relative_to(path)) if path.is_dir() else own.name for own in paths]
    return NewRows(x, {"file": names})


def _check_form(path: Path, x: Matrix, preparation: Preparation) -> None:
    are_bytes, shape = "images" in preparation, list(preparation["stored_shape"])
    if preparation["task"] == "next_token" and x.ndim == 2:  # of any length
        return
    is_flattened = "unit_norm_centre" in preparation and np.prod(x.shape[1:]) == np.prod(shape)
    if (x.dtype == np.uint8) != are_bytes or not (list(x.shape[1:]) == shape or is_flattened):
        raise UsageError(
            f"{path} has rows of {x.dtype}{list(x.shape[1:])}, and the run's were "
            f"{'uint8' if are_bytes else 'float'}{shape}."
        )


def _from_sheet(path: Path, config: Data, preparation: Preparation, client: str | None) -> NewRows:
    if "features" in preparation:
        needed = list(dict.fromkeys(own["column"] for own in preparation["features"]))
    else:
        usual = ["Body", "Title"] if path.suffix.lower() == ".xml" else ["text"]
        needed = preparation.get("text_columns") or names_in(config.text) or usual
    sheet = _sheet(path, config, preparation, needed)
    found = {}
    for name in needed:
        try:
            found[name] = sheet.find(name, "")
        except UsageError:
            sheet.findings.problem(f"{path} needs one column '{name}', which the model reads.")
    sheet.findings.refuse_if_any()

    clients = _clients(sheet, config, preparation) if client is None else [client] * len(sheet)
    if "features" in preparation:
        x = _table(sheet, found, config, preparation, clients)
    else:
        texts = text.texts_of(sheet, list(found.values()))
        x = (_token_ids if "tokenizer" in preparation else _bag_of_words)(texts, preparation)
    for warning in sheet.findings.warnings:
        console.warn(warning)
    unused = [name for name in sheet.columns if name not in set(found.values())]
    return NewRows(x, {name: sheet.text(name).to_pylist() for name in unused}, clients)


def _sheet(path: Path, config: Data, preparation: Preparation, needed: list[str]) -> Sheet:
    """A file may lack a header only if the run's did, and then it may also lack the label."""
    is_by_place = config.header is False or config.columns
    by_name = config.having(header="auto" if is_by_place else True, columns=None, text=needed)
    sheet = read_sheet([path], by_name, Findings())
    if not is_by_place or not sheet.findings.has_problems:
        return sheet
    sheet = read_sheet([path], config.having(header=False, columns=None), Findings())
    names = list(preparation.get("columns") or names_in(config.columns) or sheet.columns)
    if len(sheet.columns) == len(names) - 1:
        names.remove(preparation["label_column"])
    if len(sheet.columns) != len(names):
        raise UsageError(
            f"{path} has no header and {len(sheet.columns)} columns. Give the {len(names)} that "
            "the run's files had, or all but the label, or name them in a header."
        )
    return replace(sheet, columns=dict(zip(names, sheet.columns.values(), strict=True)))


def _clients(sheet: Sheet, config: Data, preparation: Preparation) -> list[str] | None:
    for name in sheet.columns:
        if config.client and folded(name) == folded(config.client):
            return client_ids(sheet, name).to_pylist()
    [stem] = files.names_of([sheet.origins[0].path])
    return [stem] * len(sheet) if stem in preparation.get("clients", ()) else None


def _table(
    sheet: Sheet, found: dict[str, str], config: Data, preparation: Preparation, clients: Any
) -> np.ndarray:
    reader = ColumnReader(sheet, config.having(categorical=None))
    values: dict[str, list[Any]] = {name: [] for name in found}
    for feature in preparation["features"]:
        values[feature["column"]].append(feature["value"])
    columns = []
    for name, known in values.items():
        how = preparation.get("columns", {}).get(name, {"kind": "number", "form": ""})
        if None in known:
            column = reader.read_as(found[name], how["kind"], how["form"])
        else:
            column = _categories(sheet, found[name], known)
        if (count := column.missing.sum()) and "" not in known:
            sheet.findings.warn(
                f"{sheet.where(found[name])} lacks {count:,} values, and in training it lacked "
                "none. A number is filled in as usual, and text counts as no category."
            )
        columns.append(replace(column, name=name))
    sheet.findings.refuse_if_any()

    if unknown := "by_client" in preparation and {*(clients or [""])} - {*preparation["by_client"]}:
        who = f"the client '{min(unknown)}'" if clients else "rows without a --client"
        sheet.findings.warn(f"The run scaled by client; {who} will be scaled by all clients' rows.")
    names, numbers = numbered(np.array(clients, object)) if clients else (None, None)
    x = scaling.apply(preparation, matrix(columns, preparation["features"]), numbers, names)
    return shaped(x, config.shape)


def _categories(sheet: Sheet, name: str, known: list[str]) -> Column:
    written = sheet.text(name)
    values = np.array(written.to_pylist(), object)
    is_new = ~np.isin(values, known)
    values[is_new & among(written, MISSING)] = ""
    if (unseen := is_new & (values != "")).any():
        sheet.findings.warn(
            f"{sheet.cite(name, unseen)}, which training never saw. It counts as no category."
        )
    return Column(name, "category", values)


def _token_ids(texts: list[str], preparation: Preparation) -> np.ndarray:
    tokenizer, [length] = tokenizers.restored(preparation["tokenizer"]), preparation["stored_shape"]
    if preparation["task"] == "next_token":  # What follows a text depends on its end.
        ids = [own[:-1][-length:] for own in tokenizer.framed(texts)]
    else:
        ids = tokenizer.cut(texts, length)
    return sequences.padded(ids, length, tokenizer.padding)


def _bag_of_words(texts: list[str], preparation: Preparation) -> sparse.csr_array:
    is_split = not preparation["lower_case"]  # TensorFlow Federated's, on white space
    pattern = preparation["token_pattern"]
    tokens = [own.split() for own in texts] if is_split else words.words_of(texts, pattern)
    columns = {word: column for column, word in enumerate(preparation["vocabulary"])}
    return labels.shares(labels.count_matrix(tokens, columns), [*map(len, tokens)])
