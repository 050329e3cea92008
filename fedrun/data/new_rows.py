"""Rows that a run has not seen, taken through that run's own preparation."""

import math
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from fedrun.config.schema import Data
from fedrun.data import files, hashing, labels, pixels, sequences, tokenizers, words
from fedrun.data.examples import Matrix, numbered, shaped
from fedrun.data.for_pretrained import as_bytes
from fedrun.data.readers import arrays, libsvm, text
from fedrun.data.readers.images import images_below
from fedrun.data.scaling import scaled_features
from fedrun.data.sheets import as_trained, scaling
from fedrun.data.sheets.columns import Column, ColumnReader, matrix
from fedrun.data.sheets.findings import Findings
from fedrun.data.sheets.formats import detected_encoding, read_sheet
from fedrun.data.sheets.labelled import client_ids
from fedrun.data.sheets.sheet import Sheet, folded, names_in
from fedrun.errors import UsageError
from fedrun.support import console

Preparation = dict[str, Any]
_OF_TEXTS = {"token_pattern", "tokenizer"}  # A preparation of texts has one of these.
_ROW_NAMES = ["x", "x_test", "X_test", "test_images"]


@dataclass(frozen=True)
class NewRows:
    x: Matrix  # as the run stores its examples
    others: dict[str, list[str]] = field(default_factory=dict)  # the columns that are no input
    clients: list[str] | None = None  # of each row, if the file or the user names them


def read(
    path: Path, config: Data, given: dict[str, Any], preparation: Preparation, client: str | None
) -> NewRows:
    """`config` is the run's, and `given` are the data settings that were given for this file."""
    rows = _read(path, config, given, preparation, client)
    if learnt := preparation.get("feature_scale"):
        return replace(rows, x=scaled_features(rows.x, learnt))
    return rows


def _read(
    path: Path, config: Data, given: dict[str, Any], preparation: Preparation, client: str | None
) -> NewRows:
    if not path.exists():
        raise UsageError(f"{path} does not exist.")
    has_texts = bool(_OF_TEXTS & preparation.keys())
    if "features" in preparation:
        return _from_sheet(path, config, given, preparation, client)
    if "first_index" in preparation:
        rows = _from_libsvm(path, preparation)
    elif path.suffix.lower() in (".npz", ".npy"):
        rows = _from_array(path, _saved_rows(path), config, preparation)
    elif leaf_files := _leaf_files(path):
        leaf = arrays.leaf_split(leaf_files)
        users = leaf["client"].tolist()
        rows = _from_array(path, NewRows(leaf["x"], {"user": users}, users), config, preparation)
    elif has_texts:
        return _from_sheet(path, config, given, preparation, client)
    elif "images" in preparation:
        rows = _from_images(path, config, preparation)
    else:
        raise UsageError(
            f"{path} must be an .npy file, an .npz file with the rows as x, or LEAF's JSON."
        )
    if not has_texts:
        _check_form(path, rows.x, preparation)
    return rows if client is None else replace(rows, clients=[client] * rows.x.shape[0])


def _from_libsvm(path: Path, preparation: Preparation) -> NewRows:
    x, first = libsvm.rows_of(path)[0], preparation["first_index"]
    if x[:, :first].nnz:
        raise UsageError(
            f"{path} counts its features from 0, and the run's file counted from 1. Save it as "
            "that one was, in scikit-learn with zero_based=False."
        )
    x = x[:, first:]
    x.resize(x.shape[0], *preparation["input_shape"])  # Features that are new have no weight.
    return NewRows(x)


def _from_array(path: Path, saved: NewRows, config: Data, preparation: Preparation) -> NewRows:
    if _OF_TEXTS & preparation.keys():
        if saved.x.dtype.kind not in "US" or saved.x.ndim != 1:
            raise UsageError(f"{path} must hold one text for each row, as the run's data did.")
        texts = [row.decode() if isinstance(row, bytes) else row for row in saved.x.tolist()]
        return replace(saved, x=_encoded_texts(texts, preparation))
    x = arrays.features_of(saved.x, str(path), config.shape)
    if "pretrained" in preparation and x.dtype != np.uint8 and (images := as_bytes(x)) is not None:
        x = images
    return replace(saved, x=_as_stored_images(x, preparation))


def _saved_rows(path: Path) -> NewRows:
    if path.suffix.lower() == ".npy":
        with files.reading(path, "an array of numbers"):
            return NewRows(np.load(path))
    saved = arrays.saved_arrays(path)
    names = [name for name in _ROW_NAMES if name in saved][:1] or list(saved)
    if len(names) != 1:
        raise UsageError(f"{path} holds {', '.join(saved)}. Save the rows to predict as x.")
    return NewRows(saved[names[0]])


def _leaf_files(path: Path) -> list[Path]:
    """The file, or a folder's files, if they are in LEAF's layout."""
    paths = sorted(path.iterdir()) if path.is_dir() else [path]
    paths = [file for file in paths if file.suffix.lower() == ".json" and not files.is_hidden(file)]
    return paths if paths and b'"user_data"' in paths[0].read_bytes() else []


def _from_images(path: Path, config: Data, preparation: Preparation) -> NewRows:
    paths = images_below(path)
    if not paths:
        raise UsageError(f"{path} is no image, and no folder with images.")
    shape, side = preparation["stored_shape"], config.image_size
    # data.unit_norm stores flat rows, whose shape no longer tells the images' size.
    size = (shape[0], shape[1]) if len(shape) == 3 else (side, side) if side else None
    x = pixels.decode(paths, path, size, preparation.get("bits", 16))
    names = [str(file.relative_to(path)) if path.is_dir() else file.name for file in paths]
    return NewRows(_as_stored_images(x, preparation), {"file": names})


def _as_stored_images(x: Matrix, preparation: Preparation) -> Matrix:
    """Grey or RGB images get the run's size and channels. Other rows stay as they are."""
    shape = tuple(preparation["stored_shape"])
    are_images = "images" in preparation and x.dtype == np.uint8 and x.ndim - 1 == len(shape) == 3
    if are_images and x.shape[1:] != shape and {x.shape[-1], shape[-1]} <= {1, 3}:
        return pixels.fitted(x, shape)
    return x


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


def _from_sheet(
    path: Path, run: Data, given: dict[str, Any], preparation: Preparation, client: str | None
) -> NewRows:
    config = _reading_settings(path, run).having(**given)
    if "features" in preparation:
        needed = list(dict.fromkeys(own["column"] for own in preparation["features"]))
    else:
        usual = ["Body", "Title"] if path.suffix.lower() == ".xml" else ["text"]
        needed = preparation.get("text_columns") or names_in(config.text) or usual
    sheet = _sheet(path, config, preparation, needed).with_empty_rows()
    found = {}
    for name in needed:
        try:
            found[name] = sheet.find(name, "")
        except UsageError:
            sheet.findings.problem(f"{path} needs one column '{name}', which the model reads.")
    sheet.findings.refuse_if_any()

    clients = _clients(sheet, config, preparation) if client is None else [client] * len(sheet)
    if "features" in preparation:
        columns = _columns(sheet, found, config, run.decimal, preparation)
        x = shaped(_scaled(sheet, columns, preparation, clients), config.shape)
    else:
        x = _encoded_texts(text.texts_of(sheet, list(found.values())), preparation)
    for warning in sheet.findings.warnings:
        console.warn(warning)
    unused = [name for name in sheet.columns if name not in set(found.values())]
    return NewRows(x, {name: sheet.text(name).to_pylist() for name in unused}, clients)


def _reading_settings(path: Path, run: Data) -> Data:
    """The run's, but for those that the new file may well contradict."""
    config = run.having(decimal="auto", date_format=None, verbatim=False)
    if run.encoding:
        encoding = detected_encoding(files.unpacked_content(path)[1])
        if encoding and encoding.lower().startswith("utf"):
            return config.having(encoding=None)
    return config


def _sheet(path: Path, config: Data, preparation: Preparation, needed: list[str]) -> Sheet:
    """A file may lack a header only if the run's did, and then it may also lack the label."""
    is_by_place = config.header is False or config.columns
    by_name = config.having(header="auto" if is_by_place else True, columns=None, text=needed)
    if not is_by_place:
        return read_sheet([path], by_name, Findings())
    with suppress(UsageError):  # A single row looks like a header without data.
        sheet = read_sheet([path], by_name, Findings())
        if not sheet.findings.has_problems:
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
    known = [*preparation.get("clients", ()), *preparation.get("by_client", ())]
    for name in sheet.columns:
        if config.client and folded(name) == folded(config.client):
            return as_trained.as_known(client_ids(sheet, name).to_pylist(), known)
    [stem] = files.names_of([sheet.origins[0].path])
    return [stem] * len(sheet) if stem in known else None


def _columns(
    sheet: Sheet, found: dict[str, str], config: Data, run_decimal: str, preparation: Preparation
) -> list[Column]:
    """`found` gives the sheet's name for each of the run's columns."""
    described = preparation.get("columns", {})  # The first release read nothing but numbers.
    values: dict[str, list[Any]] = {name: [] for name in found}
    trained = {}
    for place, feature in enumerate(preparation["features"]):
        name = feature["column"]
        values[name].append(feature["value"])
        how = described.get(name, {"kind": "number", "form": ""})
        if feature["value"] is None and how["kind"] == "number":
            trained[found[name]] = as_trained.TrainedNumbers(
                how["form"], how.get("mark", ""), how.get("sign"), _usual_size(preparation, place)
            )
    numbers = as_trained.NumbersAsTrained(sheet, config, trained, run_decimal)

    columns = []
    for name, known in values.items():
        if found[name] in trained:
            column = numbers.column(found[name])
        elif None in known:
            form = described[name]["form"]
            column = as_trained.dates_as_trained(sheet, found[name], form, config)
        elif preparation.get("hashed"):
            reader = ColumnReader(sheet, config.having(categorical=None))
            column = as_trained.hashed(reader.category(found[name], described[name]["form"]))
        else:
            column = as_trained.categories_as_trained(sheet, found[name], known)
        if (count := column.missing.sum()) and "" not in known:
            sheet.findings.warn(
                f"{sheet.where(found[name])} lacks {count:,} values, and in training it lacked "
                "none. A number is filled in as usual, and text counts as no category."
            )
        columns.append(replace(column, name=name))
    sheet.findings.refuse_if_any()
    return columns


def _usual_size(preparation: Preparation, feature: int) -> float | None:
    """The root mean square of a feature's numbers in the training rows, as they were read."""
    if not preparation.get("pooled", True):
        return None
    return math.hypot(preparation["mean"][feature], preparation["std"][feature])


def _scaled(
    sheet: Sheet, columns: list[Column], preparation: Preparation, clients: list[str] | None
) -> np.ndarray:
    can_fall_back = "by_client" in preparation and preparation.get("pooled", True)
    if unknown := can_fall_back and {*(clients or [""])} - {*preparation["by_client"]}:
        who = f"the client '{min(unknown)}'" if clients else "rows that name no client"
        sheet.findings.warn(f"The run scaled by client; {who} will be scaled by all clients' rows.")
    names, numbers = numbered(np.array(clients, object)) if clients else (None, None)
    return scaling.apply(preparation, matrix(columns, preparation["features"]), numbers, names)


def _encoded_texts(texts: list[str], preparation: Preparation) -> Matrix:
    return (_token_ids if "tokenizer" in preparation else _bag_of_words)(texts, preparation)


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
    if "word_buckets" in preparation:
        return hashing.word_shares(tokens, preparation["word_buckets"])
    columns = {word: column for column, word in enumerate(preparation["vocabulary"])}
    return labels.shares(labels.count_matrix(tokens, columns), [*map(len, tokens)])
