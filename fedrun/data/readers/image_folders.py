"""List the images below data.path, each with its split and the folders that it lies in."""

from pathlib import Path
from typing import NamedTuple

from fedrun.config.schema import Data
from fedrun.data.io import files, pixels
from fedrun.data.io.data_files import given_paths
from fedrun.data.io.split_names import SPLIT_BY_USUAL_WORD, SPLIT_BY_WORD, take_split_word, words_of
from fedrun.errors import UsageError


class Picture(NamedTuple):
    path: Path
    split: str
    folders: tuple[str, ...]  # from the top, without the split's folder


def list_pictures(root: Path, config: Data) -> list[Picture]:
    if config.mask:
        return _list_below(root, config)
    pictures = _list_below(unwrap(root), config)
    depth = max((len(picture.folders) for picture in pictures), default=0)
    is_wrapper_a_level = config.layout and depth < len(config.layout.strip("/").split("/"))
    return _list_below(root, config) if is_wrapper_a_level else pictures


def _given_folders(config: Data) -> dict[str, Path]:
    paths = given_paths(config).items()
    return {split: files.existing_path(path, f"data.{split}_path") for split, path in paths}


def _list_below(top: Path, config: Data) -> list[Picture]:
    if config.split is False:
        found = {"train": top}
    elif config.mask:  # A patient's folder may have any word in its name.
        found = {"train": top} | _named_as_splits(folders_in(top))
    elif config.verbatim:
        found = _find_split_folders(top, SPLIT_BY_USUAL_WORD)
    else:
        found = _find_other_splits(top) | _find_split_folders(top, SPLIT_BY_WORD)
    given = _given_folders(config)

    pictures = []
    for split, folder in (found | given).items():
        if not folder.is_dir():
            raise UsageError(f"{folder} must be a folder of images, laid out as data.path is.")
        is_doubled = folders_in(folder) == [folder / folder.name]  # as in train/train/CLASS
        base = folder / folder.name if is_doubled else folder
        others = [
            path for name, path in [*found.items(), *given.items()] if name not in (split, "train")
        ]
        for path in images_below(base):
            if split in given or not any(map(path.is_relative_to, others)):
                pictures.append(Picture(path, split, path.relative_to(base).parts[:-1]))
    if found["train"] != top or config.split is False or config.verbatim:
        return pictures
    return _with_inner_splits(pictures, given)


def _with_inner_splits(pictures: list[Picture], given: dict[str, Path]) -> list[Picture]:
    """Find splits further down, as in CLIENT/train/CLASS. They have only splits beside them."""
    children: dict[tuple[str, ...], set[str | None]] = {}
    for folders in {picture.folders for picture in pictures if picture.split == "train"}:
        for level in range(1, len(folders)):
            children.setdefault(folders[:level], set()).add(
                SPLIT_BY_WORD.get(folders[level].lower())
            )
    parents = {parent for parent, splits in children.items() if None not in splits}
    if not any("train" in children[parent] for parent in parents):
        return pictures
    moved = []
    for path, split, folders in pictures:
        level = next((n for n in range(1, len(folders)) if folders[:n] in parents), 0)
        if split != "train" or not level:
            moved.append(Picture(path, split, folders))
        elif (inner := SPLIT_BY_WORD[folders[level].lower()]) not in given:
            moved.append(Picture(path, inner, folders[:level] + folders[level + 1 :]))
    return moved


def _find_other_splits(root: Path) -> dict[str, Path]:
    """Find held-out folders of classes beside a plain train/, or beside the clients' folders."""
    folders = folders_in(root)
    has_training = "train" in _named_as_splits(folders)
    found: dict[str, Path] = {}
    for folder in folders:
        split, rest, _ = take_split_word(folder.name)
        if split in ("test", "val") and (has_training or not rest) and folders_in(folder):
            found.setdefault(split, folder)
    return found


def _find_split_folders(root: Path, splits: dict[str, str]) -> dict[str, Path]:
    """Return each split's folder, such as train/ or seg_train/, or else `root` for training."""
    folders = folders_in(root)
    exact = _named_as_splits(folders, splits)
    if "train" in exact:
        return exact
    matches: dict[str, Path] = {}
    for folder in folders:
        words = words_of(folder.name)
        for split in {splits[word] for word in words if word in splits}:
            if matches.setdefault(split, folder) != folder and folders_in(folder):
                raise UsageError(f"{matches[split]} and {folder} both look like the {split} split.")
    if "train" in matches and folders_in(matches["train"]):
        return matches
    if "train" in matches and len(matches) > 1:
        raise UsageError(
            f"{root} holds splits, such as {matches['train'].name}, with no folder per class in "
            "them. If the labels are in a table, give that table as data.path."
        )
    return {"train": root}


def _named_as_splits(
    folders: list[Path], splits: dict[str, str] = SPLIT_BY_WORD
) -> dict[str, Path]:
    return {splits[path.name.lower()]: path for path in folders if path.name.lower() in splits}


def unwrap(folder: Path) -> Path:
    """Step into a folder that only wraps the data, as unpacking an archive often leaves one."""
    inner = folders_in(folder)
    is_wrapper = len(inner) == 1 and len(folders_in(inner[0])) > 1
    return inner[0] if is_wrapper else folder


def images_below(path: Path) -> list[Path]:
    return [file for file in files_below(path) if file.suffix.lower() in pixels.SUFFIXES]


def index_by_name(paths: list[Path], root: Path) -> dict[str, Path | None]:
    """Map names such as cats/1.png, 1.png and 1 to the image's path, or to None if ambiguous."""
    known: dict[str, Path | None] = {}
    for path in paths:
        parts = path.relative_to(root).parts
        for end in [str(path), *("/".join(parts[start:]) for start in range(len(parts)))]:
            for name in (end, end.removesuffix(path.suffix)):
                known[name] = None if name in known else path
    return known | {path.relative_to(root).as_posix(): path for path in paths}


def visible(folder: Path) -> list[Path]:
    return sorted((p for p in folder.iterdir() if not files.is_hidden(p)), key=lambda p: p.name)


def folders_in(folder: Path) -> list[Path]:
    return [path for path in visible(folder) if path.is_dir()]


def files_below(path: Path) -> list[Path]:
    return [f for child in visible(path) for f in files_below(child)] if path.is_dir() else [path]
