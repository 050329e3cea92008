"""Rows that a run has not seen, taken through that run's own preparation."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from fedrun.config.schema import Data
from fedrun.data.augment import as_bytes
from fedrun.data.examples import Matrix, shaped
from fedrun.data.io import files, pixels
from fedrun.data.prepare import hashing, labels, sequences, tokenizers, words
from fedrun.data.prepare.scaling import scaled_features
from fedrun.data.readers import arrays, libsvm, text
from fedrun.data.readers.images import images_below
from fedrun.data.sheets import new_table
from fedrun.data.sheets.new_table import Preparation
from fedrun.data.sheets.sheet import names_in
from fedrun.errors import UsageError
from fedrun.support import console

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
    config = new_table.reading_settings(path, run).having(**given)
    if "features" in preparation:
        needed = list(dict.fromkeys(own["column"] for own in preparation["features"]))
    else:
        usual = ["Body", "Title"] if path.suffix.lower() == ".xml" else ["text"]
        needed = preparation.get("text_columns") or names_in(config.text) or usual
    sheet = new_table.read(path, config, preparation, needed).with_empty_rows()
    found = {}
    for name in needed:
        try:
            found[name] = sheet.find(name, "")
        except UsageError:
            sheet.findings.problem(f"{path} needs one column '{name}', which the model reads.")
    sheet.findings.refuse_if_any()

    clients = (
        new_table.clients_of(sheet, config, preparation)
        if client is None
        else [client] * len(sheet)
    )
    if "features" in preparation:
        columns = new_table.columns_of(sheet, found, config, run.decimal, preparation)
        x = shaped(new_table.scaled(sheet, columns, preparation, clients), config.shape)
    else:
        x = _encoded_texts(text.texts_of(sheet, list(found.values())), preparation)
    for warning in sheet.findings.warnings:
        console.warn(warning)
    unused = [name for name in sheet.columns if name not in set(found.values())]
    return NewRows(x, {name: sheet.text(name).to_pylist() for name in unused}, clients)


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
