"""Decide what the folders and names of images mean: classes, clients or groups."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedrun.config.schema import Data
from fedrun.data.io.data_files import given_paths
from fedrun.data.readers.image_folders import Picture
from fedrun.data.rows_by_split import number_optional_clients
from fedrun.errors import UsageError

_LEVELS = ("client", "class", "group", "any")
_MASK_NAME = re.compile(r"(?i)[_.-](mask|seg|segmentation|gt|label)s?$")
# A folder called "mask" is not among these, since that is also a class of faces.
_MASK_FOLDER = re.compile(r"(?i)masks|labels|annotations?|segmentations?|gt|ground.?truths?")


def parse_layout(config: Data) -> list[str]:
    levels = config.layout.lower().replace("\\", "/").strip("/").split("/")
    named = [level for level in levels if level != "any"]
    has_class = "class" in levels
    if (
        not set(levels) <= set(_LEVELS)
        or len(set(named)) < len(named)
        or has_class == bool(config.mask)
    ):
        example = "client/group" if config.mask else "client/class"
        raise UsageError(
            f"data.layout={config.layout} must name each level of folders once, from the top, as "
            f"in {example}. The levels are {', '.join(_LEVELS)}. There is a class unless there "
            "are masks."
        )
    return levels


def choose_layout(pictures: Sequence[Picture], root: Path, config: Data) -> list[str]:
    """Return the levels of images with classes. Without data.layout, only one may mean anything."""
    if config.layout:
        return parse_layout(config)
    training = [picture for picture in pictures if picture.split == "train" and picture.folders]
    _refuse_masks(training)
    inner: dict[str, set[tuple[str, ...]]] = {}
    for picture in training:
        inner.setdefault(picture.folders[0], set()).add(picture.folders[1:])
    branching = next((name for name, below in inner.items() if len(below) > 1), None)
    if branching is None:
        return ["class"]
    # A level with one name in each folder, such as Office-31's images/, means nothing.
    plain = 0
    while all(len({folders[: plain + 1] for folders in below}) == 1 for below in inner.values()):
        plain += 1
    names = [{x[plain] for x in below if len(x) > plain} for below in inner.values()]
    are_shared = 2 * len(set().union(*names)) <= sum(map(len, names))
    are_numbered = all(re.search(r"\d$", name) for name in set().union(*names))
    outer, last = ("client", "class") if are_shared and not are_numbered else ("class", "group")
    likely = "/".join([outer, *["any"] * plain, last])
    example = "/".join([branching, *max(inner[branching])])
    raise UsageError(
        f"{root} has more levels of folders than classes need, as in {example}. Say what they are "
        "with data.layout: client/class if the top level holds sites or domains, class/group if "
        "the second holds patients or videos, and class if only the top level matters. The "
        f"guess is {likely}.",
        {"data.layout": likely},
    )


def _refuse_masks(pictures: Sequence[Picture]) -> None:
    """Refuse images of which about half are the masks of the others."""
    stems = {(path.parent, path.stem) for path, _, _ in pictures}
    others = [path for path, _, _ in pictures if not _MASK_FOLDER.fullmatch(path.parent.name)]
    siblings = {(path.parent.parent, path.stem) for path in others}
    patterns = []
    for path, _, _ in pictures:
        ending = _MASK_NAME.search(path.stem)
        if ending and (path.parent, path.stem[: ending.start()]) in stems:
            patterns.append((f"{{stem}}{ending[0]}{path.suffix}", path))
        elif _MASK_FOLDER.fullmatch(path.parent.name) and (path.parents[1], path.stem) in siblings:
            patterns.append((f"../{path.parent.name}/{{stem}}{path.suffix}", path))
    if len(patterns) > len(pictures) / 3:
        pattern, example = patterns[0]
        raise UsageError(
            f"{len(patterns):,} images, such as {example}, seem to be masks of the others. For "
            "segmentation, name them with data.mask. To take each folder for a class anyway, set "
            "data.layout=class.",
            {"data.mask": pattern, "model": "unet"},
        )


def find_keys(
    names: dict[str, list[str]], paths: Sequence[Path], root: Path, config: Data
) -> dict[str, Any]:
    """Number the clients and groups. `names` holds each image's, unless a pattern gives them."""
    given = [Path(path) for path in given_paths(config).values()]
    roots = [root, *(path if path.is_dir() else path.parent for path in given)]
    for key in ("client", "group"):
        if pattern := getattr(config, f"{key}_pattern"):
            names = names | {key: _search(pattern, f"data.{key}_pattern", paths, roots)}
    keys: dict[str, Any] = {}
    if "client" in names:
        keys["client"], keys["client_names"] = number_optional_clients(np.array(names["client"]))
    if "group" in names and config.group is not False:
        keys["group"] = np.unique(np.char.lower(names["group"]), return_inverse=True)[1]
    return keys


def _search(pattern: str, setting: str, paths: Sequence[Path], roots: list[Path]) -> list[str]:
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise UsageError(f"{setting}={pattern} is no regular expression: {error}.") from None
    names = []
    for path in paths:
        root = next(filter(path.is_relative_to, roots), path.parent)
        relative = path.relative_to(root).as_posix()
        match = compiled.search(relative)
        if not match or not (name := match[min(compiled.groups, 1)]):
            raise UsageError(f"{setting}={pattern} finds nothing in {relative}.")
        names.append(name)
    return names
