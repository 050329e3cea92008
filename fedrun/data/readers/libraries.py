"""Read the data sets of torchvision and of Hugging Face's library `datasets`."""

import contextlib
import inspect
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fedrun.config.schema import Data
from fedrun.data.array_keys import keys_as_array
from fedrun.data.datasets.labels import listed_labels
from fedrun.data.examples import FileFormat, Source, evenly_spaced
from fedrun.data.io import cache, files, pixels
from fedrun.data.io.split_names import SPLIT_BY_WORD
from fedrun.data.prepare import chat
from fedrun.data.readers.arrays import from_arrays
from fedrun.data.sheets.sheet import setting_as_list
from fedrun.errors import UsageError, did_you_mean, require
from fedrun.support import console, hub

_MAX_BYTES_IN_MEMORY = 2e9  # Larger images are decoded batch by batch.


def torchvision(config: Data) -> Source:
    from torchvision import datasets

    name, _, variant = (config.source or "").partition("/")
    names = [name for name in datasets.__all__ if inspect.isclass(getattr(datasets, name))]
    if name not in names:
        hint = did_you_mean(name.upper(), names) or did_you_mean(name, names)
        raise UsageError(f"data.source must name a data set of torchvision, such as SVHN.{hint}")
    splits = _open_torchvision(getattr(datasets, name), variant, config)
    picture, label = splits["train"][0]
    if not isinstance(picture, Image.Image) or not isinstance(label, int | np.integer):
        raise UsageError(
            f"data.source={name} does not hold images with one class each. Build it with your own "
            "transforms, and pass it as a Dataset."
        )
    arrays = _image_arrays(splits, 0, config)
    for split, dataset in splits.items():
        if (labels := listed_labels(dataset)) is None:
            rows = console.track(range(len(dataset)), "reading labels", len(dataset))
            labels = np.array([dataset[row][1] for row in rows])
        arrays[f"y_{split}"] = labels
    return _to_source(arrays, config, getattr(splits["train"], "classes", None))


def _open_torchvision(code: Any, variant: str, config: Data) -> dict[str, Any]:
    """Return the splits by name. A constructor takes `train=`, `split=` or neither."""
    parameters = inspect.signature(code).parameters
    root = files.existing_data_path(config) if config.path else cache.cache_folder() / "torchvision"
    options: dict[str, Any] = {"root": str(root)} if "root" in parameters else {}
    is_mnist_like = "train" in parameters or "train" in inspect.signature(code.__base__).parameters
    if "download" in parameters or is_mnist_like:
        options["download"] = not config.path
    choices: dict[str, dict[str, Any]] = {"train": {}}
    if is_mnist_like:
        options |= {"split": variant} if variant else {}
        choices = {"train": {"train": True}, "test": {"train": False}}
    elif "split" in parameters:
        first = parameters["split"].default  # It may be "trainval" or "train-standard".
        choices = {"train": {"split": first}, "test": {"split": "test"}, "val": {"split": "val"}}
    splits = {}
    for split, choice in choices.items():
        try:
            with contextlib.redirect_stdout(sys.stderr):
                splits[split] = code(**options, **choice)
        except Exception as error:  # Downloading and parsing raise many types of errors.
            if split == "train" or "for argument split" not in str(error):
                raise UsageError(
                    f"data.source={config.source} cannot be read from {root}: "
                    f"{hub.first_line(error)}\nOffline, give as data.path the `root` folder into "
                    "which torchvision has downloaded it. A variant is named as in EMNIST/letters."
                ) from None
    return splits


def huggingface(config: Data) -> Source:
    splits = _open_huggingface(config)
    features = splits["train"].features

    def column(setting: str, name: str) -> str:
        if name not in features:
            raise UsageError(
                f"{setting}={name} is not a column.{did_you_mean(name, features)} The columns: "
                f"{', '.join(features)}."
            )
        return name

    def values(name: str) -> Iterator[tuple[str, list[Any]]]:
        return ((split, rows.select_columns(name)[:][name]) for split, rows in splits.items())

    def of_type(kind: str) -> list[str]:
        return [name for name, feature in features.items() if type(feature).__name__ == kind]

    arrays: dict[str, Any] = {}
    warnings, class_names, file_format = [], None, FileFormat()
    if config.task != "next_token":
        only = of_type("ClassLabel") if len(of_type("ClassLabel")) == 1 else ["label"]
        label = column("data.label", config.label or ("label" if "label" in features else only[0]))
        class_names = getattr(features[label], "names", None)
        for split, y in list(values(label)):
            if class_names and -1 in y:  # That is how the library marks a hidden label.
                if split == "train" or set(y) != {-1}:
                    raise UsageError(f"Row {y.index(-1)} of {split} has no label. Filter it out.")
                warnings.append(f"The split {split} has no labels, and is left out.")
                del splits[split]
            else:
                arrays[f"y_{split}"] = np.array(y, object if None in y else None)
    if config.client:
        ids = values(column("data.client", config.client))
        arrays |= {f"client_{split}": np.array(of_split, object) for split, of_split in ids}
    for key in ("group", "time"):
        if name := getattr(config, key):
            keys = values(column(f"data.{key}", str(name)))
            arrays |= {f"{key}_{split}": keys_as_array(of_split) for split, of_split in keys}
            config = config.with_options(**{key: key})

    chat_columns = chat.columns_of(config)
    if config.image or (of_type("Image") and not (config.text or chat_columns)):
        if not config.image and len(of_type("Image")) > 1:
            raise UsageError(f"Choose one of {', '.join(of_type('Image'))} with data.image.")
        image = column("data.image", config.image or of_type("Image")[0])
        if image not in of_type("Image"):
            raise UsageError(f"data.image={image} holds {features[image]}, and not images.")
        only_images = {split: rows.select_columns(image) for split, rows in splits.items()}
        arrays |= _image_arrays(only_images, image, config)
    else:
        names = chat_columns or setting_as_list(config.text or "text")
        columns = [dict(values(column("data.text", name))) for name in names]
        for split in splits:
            cells = [of_column[split] for of_column in columns]
            if chat_columns:
                where = f"{split}, row {{}}".format
                arrays[f"x_{split}"] = chat.conversations(cells, config, where)
            else:
                arrays[f"x_{split}"] = [
                    " ".join(str(x or "") for x in row) for row in zip(*cells, strict=True)
                ]
        file_format = FileFormat(text_columns=names[:-1] if config.response else names)
    source = _to_source(arrays, config, class_names)
    return replace(source, file_format=file_format, warnings=[*warnings, *source.warnings])


def _open_huggingface(config: Data) -> dict[str, Any]:
    require("data=huggingface", "huggingface", "datasets")
    import datasets

    if not (config.path or config.source):
        raise UsageError("data=huggingface needs a name as data.source, or a folder as data.path.")
    name = str(files.existing_data_path(config)) if config.path else config.source
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # It would report even a local folder's use.
    if not sys.stderr.isatty():
        datasets.disable_progress_bars()
    is_saved = any(Path(name, file).is_file() for file in ("dataset_dict.json", "state.json"))
    try:
        loaded = (
            datasets.load_from_disk(name)
            if is_saved
            else datasets.load_dataset(name, config.subset)
        )
    except Exception as error:  # The library and its HTTP client raise many types of errors.
        raise UsageError(
            f"The data set {name} cannot be loaded: {hub.first_line(error)}\nChoose among its "
            "configurations with data.subset. Offline, give as data.path a folder of its files, "
            "or one that save_to_disk wrote."
        ) from None
    given = loaded if isinstance(loaded, dict) else {"train": loaded}
    found: dict[str, str] = {}
    for word, split in SPLIT_BY_WORD.items():
        if word in given:
            found.setdefault(split, word)
    if "train" not in found:
        raise UsageError(f"{name} has no split called train, only {', '.join(given)}.")
    if unused := [split for split in given if split not in found.values()]:
        console.warn(f"{name}: these splits are not used: {', '.join(unused)}.")
    return {split: given[name].with_format(None) for split, name in found.items()}


@dataclass(frozen=True)
class _DecodedImages:
    """A split's images as arrays of bytes. Each is decoded when it is asked for."""

    dataset: Any
    key: int | str  # of the image in an item
    side: int | None
    channels: int

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, row: int) -> np.ndarray:
        return pixels.to_array(self.dataset[row][self.key], self.side, self.channels)


def _image_arrays(splits: dict[str, Any], key: int | str, config: Data) -> dict[str, Any]:
    """Return x_train and the like: as arrays if they fit in memory, or else decoded as needed."""
    train, side = splits["train"], config.image_size
    sample = evenly_spaced(len(train), min(len(train), 200)).tolist()
    channels = 3 if any(Image.getmodebase(train[row][key].mode) != "L" for row in sample) else 1
    images = {split: _DecodedImages(rows, key, side, channels) for split, rows in splits.items()}
    shape = images["train"][0].shape
    fits = np.prod(shape, dtype=float) * sum(map(len, images.values())) <= _MAX_BYTES_IN_MEMORY
    arrays: dict[str, Any] = {}
    for split, rows in images.items():
        arrays[f"x_{split}"] = x = np.empty((len(rows), *shape), np.uint8) if fits else rows
        checked = range(len(rows)) if fits else evenly_spaced(len(rows), 100).tolist()
        for row in console.track(checked, "reading images", len(checked)):
            with files.reading(Path(f"Image {row} of {split}"), "an image"):
                image = rows[row]
            if image.shape != shape:
                raise UsageError(
                    f"Image {row} of {split} is {image.shape[0]}×{image.shape[1]}, and the first "
                    f"is {shape[0]}×{shape[1]}. Resize all with data.image_size=.",
                    {"data.image_size": min(*image.shape[:2], *shape[:2], 64)},
                )
            if isinstance(x, np.ndarray):
                x[row] = image
    return arrays


def _to_source(arrays: dict[str, Any], config: Data, class_names: list[str] | None) -> Source:
    if class_names and config.task == "auto":
        config = config.with_options(task="multiclass")
    title = str(config.source or config.path)
    source = replace(from_arrays(arrays, config, title), remark=title)
    if class_names and source.labels and max(source.labels) < len(class_names):
        return replace(source, written_labels=[class_names[number] for number in source.labels])
    return source
