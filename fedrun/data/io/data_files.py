"""List the files of data.path, data.test_path and data.val_path, each with its split and client."""

import glob
import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from fedrun.config.schema import Data
from fedrun.data.io import files
from fedrun.data.io.other_programs import refuse_if_foreign
from fedrun.data.io.split_names import take_split_word, words_of
from fedrun.errors import UsageError

_NOT_DATA = re.compile(r"(?i)(readme|licen[cs]e|~\$).*")
_SHARD = re.compile(r"-\d+-of-\d+(-\w+)?$")  # as in Hugging Face's train-00000-of-00002
_SPLIT_BY_SUFFIX = {".t": "test", ".test": "test", ".val": "val", ".train": "train"}  # LIBSVM's


@dataclass(frozen=True)
class DataFiles:
    paths: list[Path]
    splits: list[str]  # of each file: "train", "test" or "val"
    clients: list[str]  # of each file, or "" if its name gives none
    warnings: list[str] = field(default_factory=list)

    @property
    def remark(self) -> str:
        """Names the held-out files, for the run's header."""
        texts = []
        for split in ("test", "val"):
            names = [x.name for x, own in zip(self.paths, self.splits, strict=True) if own == split]
            if names:
                texts.append(f"{split}: {', '.join(names[:4])}{', …' if len(names) > 4 else ''}")
        return "; ".join(texts)


class _Name(NamedTuple):
    """What a file's path says."""

    split: str | None
    client: str  # the path without the split's name
    is_certain: bool = True  # It is false if the split's name is not at the end.
    is_whole: bool = False  # whether the file or a folder has just the split's name


def given_paths(config: Data) -> dict[str, str]:
    """Return data.test_path and data.val_path by split, where they are set."""
    paths = {"test": config.test_path, "val": config.val_path}
    return {split: path for split, path in paths.items() if path}


def find_data_files(config: Data, suffixes: Collection[str] = ()) -> DataFiles:
    """`suffixes` filters the files of a folder."""
    warnings: list[str] = []
    path = config.path or str(files.existing_data_path(config))
    given = {
        split: _list_files(of_split, f"data.{split}_path", suffixes, warnings)
        for split, of_split in given_paths(config).items()
    }
    taken = [file.resolve() for paths in given.values() for file in paths]
    if len(set(taken)) < len(taken):
        raise UsageError("data.test_path and data.val_path name the same file. Drop one.")
    listed = _list_files(path, "data.path", suffixes, warnings)
    if config.split is False:  # A folder called test is then a folder like any other.
        listed = [file for file in listed if file.parent == Path(path)] or listed
    if config.verbatim and Path(path).is_dir():  # Stored runs skipped ARFF files in a folder.
        listed = [file for file in listed if file.suffix != ".arff"] or listed
    paths = [file for file in listed if file.resolve() not in taken]
    if not paths:
        raise UsageError("Every file of data.path is held out, so none is left to train on.")

    names = _read_names(listed, paths) if config.split is not False else {}
    if not given and not _has_held_out(names):
        clients = [""] if Path(path).is_file() else files.short_names(paths)
        return DataFiles(paths, ["train"] * len(paths), clients, warnings)

    names = _without_extra_files(names, given, warnings) if names else _as_training(path, paths)
    for split, held_out in given.items():
        for file in held_out:
            names[file] = _Name(split, _read_name(file, _common_folder(held_out)).client)
    splits = [name.split or "train" for name in names.values()]
    return DataFiles(list(names), splits, _choose_clients(list(names.values())), warnings)


def _list_files(
    name: str, setting: str, suffixes: Collection[str], warnings: list[str]
) -> list[Path]:
    """Return the data files of a file, folder or glob. Add a warning if others are skipped."""
    if not Path(name).exists() and glob.has_magic(name):
        entries = sorted(map(Path, glob.glob(name, recursive=True)))  # noqa: PTH207
        suffixes = ()
    elif (path := files.existing_path(name, setting)).is_dir():
        entries = _entries_of(path)
    else:
        return [path]

    def is_data(path: Path) -> bool:
        suffix = files.uncompressed_name(path).suffix.lower()
        is_known = not suffixes or suffix in {*suffixes, ".zip"}
        return path.is_file() and is_known and not _NOT_DATA.fullmatch(path.name)

    visible = [path for path in entries if not files.is_hidden(path)]
    paths = [path for path in visible if is_data(path)]
    if suffixes:  # An ARFF file is often a copy of another file of the same name.
        stems = {path.stem for path in paths if path.suffix != ".arff"}
        paths = [path for path in paths if path.suffix != ".arff" or path.stem not in stems]
    if not paths:
        for path in visible:
            refuse_if_foreign(path)
        raise UsageError(f"{setting}={name} holds no file that this kind of data is read from.")
    if skipped := sorted(path.name for path in set(visible) - set(paths)):
        warnings.append(f"{name}: skipped {', '.join(skipped[:10])}.")
    return paths


def _entries_of(folder: Path) -> list[Path]:
    """List a folder. Look into the folders in it that are splits, or that hold a training file."""
    entries = sorted(path for path in folder.iterdir() if not files.is_hidden(path))
    has_files = any(path.is_file() and not _NOT_DATA.fullmatch(path.name) for path in entries)
    listed = []
    for entry in entries:
        inner = sorted(entry.iterdir()) if entry.is_dir() else []
        split, _, is_last = take_split_word(entry.name)
        holds_splits = any(_read_name(path, entry).split == "train" for path in inner)
        is_opened = inner and ((split and is_last) or (holds_splits and not has_files))
        listed += _entries_of(entry) if is_opened else [entry]
    return listed


def _common_folder(paths: list[Path]) -> Path:
    return Path(os.path.commonpath([path.parent for path in paths]))


def _read_name(path: Path, root: Path) -> _Name:
    name = files.uncompressed_name(path)
    parts = [*name.parent.relative_to(root).parts, _SHARD.sub("", name.stem)]
    if words_of(parts[-1]) == ["train", "val"]:  # It holds both, and is trained on.
        parts[-1] = "train"
    if split := _SPLIT_BY_SUFFIX.get(name.suffix.lower()):
        return _Name(split, "/".join(parts))
    mentions = [take_split_word(part) for part in parts]
    # A whole folder called train says more than a file in it that is called blood_test.
    ranks = [
        (split is not None and not rest, is_last, bool(split)) for split, rest, is_last in mentions
    ]
    level = ranks.index(max(ranks))
    split, parts[level], is_last = mentions[level]
    for other, (other_split, rest, is_other_last) in enumerate(mentions):
        if other_split == split and is_other_last:  # as in test/north_test.csv
            parts[other] = rest
    return _Name(split, "/".join(filter(None, parts)), is_last or split is None, ranks[level][0])


def _read_names(listed: list[Path], paths: list[Path]) -> dict[Path, _Name]:
    """Read each file's name. Return nothing if the names do not tell any files apart."""
    root = _common_folder(listed)
    names = {path: _read_name(path, root) for path in paths}
    splits = {name.split for name in names.values()}
    if len(splits) == 1 and splits < {"test", "val"}:  # The word is part of every file's name.
        return {}
    if "train" not in splits:  # Among clients, dev is a person or a server.
        names |= {path: _Name(None, path.stem) for path in names if path.stem.lower() == "dev"}

    training = {name.client for name in names.values() if name.split in (None, "train")}
    held_out = {path: name for path, name in names.items() if name.split in ("test", "val")}
    has_match = any(name.client in training for name in held_out.values())
    clients = {split: {x.client for x in held_out.values() if x.split == split} for split in splits}
    for path, name in held_out.items():
        others = clients[name.split]
        is_expected = has_match or "train" in splits or len(others) == 1
        if not (training and (name.client in training or (name.is_certain and is_expected))):
            is_alone = training and len(others) == 1
            raise UsageError(
                f"By its name, {path} may be the {name.split} split. If it is, give it as "
                f"data.{name.split}_path. To train on every file, set data.split=false.",
                {f"data.{name.split}_path": str(path)} if is_alone else {"data.split": False},
            )
    for path, name in names.items():
        if name.split == "train" and not name.is_certain and not has_match:
            names[path] = _Name(None, files.uncompressed_name(path).stem)
    return names


def _has_held_out(names: dict[Path, _Name]) -> bool:
    return any(name.split in ("test", "val") for name in names.values())


def _as_training(path: str, paths: list[Path]) -> dict[Path, _Name]:
    clients = [""] if Path(path).is_file() else files.short_names(paths)
    return {file: _Name("train", client) for file, client in zip(paths, clients, strict=True)}


def _without_extra_files(
    names: dict[Path, _Name], given: Collection[str], warnings: list[str]
) -> dict[Path, _Name]:
    """Drop the splits that a setting replaces, and files that may hold all splits together.

    Those are the files beside a plain `train`, and a.csv beside a_train.csv.
    """
    is_train_named = any(name.split == "train" and name.is_whole for name in names.values())
    divided = {name.client for name in names.values() if name.split == "train"}
    kept = {
        path: name
        for path, name in names.items()
        if name.split not in given
        and (name.split or not (is_train_named or name.client in divided))
    }
    if skipped := [path.name for path in names if path not in kept]:
        warnings.append(f"Skipped, as other files give the splits: {', '.join(skipped[:10])}.")
    return kept


def _choose_clients(names: list[_Name]) -> list[str]:
    """Return each file's client. Files are clients only if there are several to train on."""
    training = {name.client for name in names if name.split in (None, "train")}
    if len(training) < 2:
        return [""] * len(names)
    shared = []  # A split of one file that matches no client, such as global_test, belongs to all.
    for split in ("test", "val"):
        clients = {name.client for name in names if name.split == split}
        if len(clients) == 1 and not clients & training:
            shared.append(split)
    return ["" if name.split in shared else name.client for name in names]
