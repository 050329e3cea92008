"""Find the task of a Dataset, and the labels by which its rows are split and partitioned.

Training and evaluation never use these labels. They take the targets that come with each batch,
since a transform may change them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from fedrun.config.schema import Data
from fedrun.contracts.task import VOID
from fedrun.data.prepare import labels
from fedrun.data.streaming import randomness
from fedrun.data.streaming.items import ItemReader, Items, Request
from fedrun.data.streaming.loader import Loader, count_processes
from fedrun.errors import UsageError
from fedrun.support import console, limits, trees
from fedrun.support.trees import Tree

_ITEMS_PER_REQUEST = 64


class Labels(NamedTuple):
    task: str
    y: np.ndarray  # for every item of the reader; it has no columns if the labels were not read
    outputs: int  # the number of classes, or of values to predict
    names: list[Any] | None = None


def find_labels(train: Items, config: Data, loaders: int | str) -> Labels:
    reader, task, targets = train.reader, config.task, train.first.targets

    def scan(summarise: Callable[[Tree, Tree], Any]) -> np.ndarray:
        def of_item(item: Any, number: int) -> Any:
            batch = reader.batch_of([item], [number])
            try:
                return summarise(*batch)
            except ValueError as error:
                problem = f"{reader.name([number])} has the targets {trees.describe(batch[1])}"
                raise UsageError(f"{problem} in a batch of one, and {error}.") from None

        return np.array(read_every_item(train, of_item, "labels", loaders))

    if task == "survival":
        return Labels(task, scan(_time_and_event), outputs=1)
    if task == "segmentation":
        highest, has_one, has_void = scan(_summarise_mask).T
        if has_void.any() and not has_one.any():
            raise UsageError(
                f"The mask of {reader.name([int(has_void.argmax())])} holds 255, which marks "
                "pixels to ignore, and no mask holds the class 1. Number the classes from 0."
            )
        count = max(int(highest.max()) + 1, 2)
        return Labels(task, highest, count, list(range(count)))
    unread = np.empty((reader.offsets[-1], 0))
    if task == "next_token":
        return Labels(task, unread, int(scan(_highest_token).max()) + 1)

    sample = [reader.read(Request(np.array([number])))[:2] for number in train.sample]
    is_alike = isinstance(targets, Tensor) and trees.can_stack([batch[1] for batch in sample])
    is_input = is_alike and all(isinstance(x, Tensor) and x.equal(y) for x, y in sample)
    is_vector = is_alike and targets.ndim <= 2 and targets.shape[:1] == (1,) and not is_input
    width = targets.shape[1] if is_alike and targets.ndim > 1 else 1
    if task == "any":
        values = torch.cat([y for _, y in sample]) if is_vector and width == 1 else None
        if values is None or not labels.are_class_numbers(
            values.double().numpy(), values.is_floating_point()
        ):
            return Labels(task, unread, width)
    elif not is_vector:
        if task == "regression" or (task == "auto" and is_input and targets.is_floating_point()):
            return Labels("regression", unread, width)
        if task == "auto":
            return Labels("any", unread, width)
        raise UsageError(
            f"task={task} needs a label for each item, and the targets of {reader.name([0])} are "
            f"{trees.describe(targets)} in a batch of one."
        )

    listed = [listed_labels(dataset) for dataset in reader.datasets]
    if width == 1 and all(part is not None for part in listed) and not reader.has_collate:
        y = np.concatenate([np.asarray(part, float).reshape(-1, 1) for part in listed])
    else:
        y = scan(partial(_vector, width))
    return _interpret(y, task, targets.is_floating_point(), reader)


def read_every_item(
    train: Items, function: Callable[[Any, int], Any], what: str, loaders: int | str
) -> list[Any]:
    """Return `function(item, number)` for each item of every split."""
    reader, total = train.reader, int(train.reader.offsets[-1])

    def read(start: int) -> list[Any]:
        numbers = range(start, min(start + _ITEMS_PER_REQUEST, total))
        with randomness.as_in_a_loader_process():
            return [function(reader.item(number, number), number) for number in numbers]

    processes = count_processes(loaders, train.seconds_per_item(), total, limits.cores())
    with Loader(read, processes) as loader:
        parts = loader.map(range(0, total, _ITEMS_PER_REQUEST))
        return list(console.track((x for part in parts for x in part), f"reading {what}", total))


def listed_labels(dataset: Any) -> np.ndarray | None:
    """Return the labels without reading the items, if the Dataset's class is known to list them."""
    if type(dataset) is TensorDataset and len(dataset.tensors) == 2:
        return dataset.tensors[1].detach().cpu().double().numpy()
    if type(dataset) is Subset:
        whole = listed_labels(dataset.dataset)
        return None if whole is None else whole[np.asarray(dataset.indices)]
    if type(dataset) is ConcatDataset:
        parts: list[Any] = [listed_labels(part) for part in dataset.datasets]
        return (
            None
            if any(part is None for part in parts)
            else np.concatenate([p.ravel() for p in parts])
        )
    getter = type(dataset).__getitem__
    module = getattr(getter, "__module__", "").removeprefix("torchvision.datasets.")
    is_known = module in ("cifar", "folder", "mnist", "svhn", "usps")
    if not is_known or getattr(dataset, "target_transform", True) is not None:
        return None
    if module == "folder":  # Its items come from `samples`, which users filter.
        return np.array([label for _, label in dataset.samples])
    listed = np.asarray(dataset.labels if module == "svhn" else dataset.targets)
    return listed if listed.shape == (len(dataset),) else None


def _interpret(y: np.ndarray, task: str, is_float: bool, reader: ItemReader) -> Labels:
    """Decide the task as for arrays, but leave the class numbers as the Dataset has them."""
    are_classes = y.shape[1] == 1 and labels.are_class_numbers(y, is_float and task != "multiclass")
    is_quantity = y.min() > 1 and len(np.unique(y)) > labels.FEW_CLASSES  # such as ages
    if task == "any" and (is_quantity or not are_classes):
        return Labels(task, y[:, :0], y.shape[1])
    if not (is_finite := np.isfinite(y).all(1)).all():
        raise UsageError(f"The target of {reader.name([int(is_finite.argmin())])} is not finite.")
    if task == "auto" and y.shape[1] == 1 and is_float and not are_classes:
        task = "regression"
    if task != "any":
        task, names, encoded = labels.encode_labels(y, task, "The Dataset's target")
        if task != "multiclass" or y.shape[1] > 1:
            return Labels(task, encoded, y.shape[1], names)
    if not are_classes:
        row = int(((y < 0) | (y % 1 != 0) | (y >= labels.MAX_CLASSES_ASKED)).argmax())
        raise UsageError(
            f"{reader.name([row])} has the label {y[row, 0]:g}. Number the classes from 0, up to "
            f"{labels.MAX_CLASSES_ASKED - 1:,}, or give your loss as `task`."
        )
    reader.classes = count = max(int(y.max()) + 1, 2)
    outputs = 1 if task == "any" and is_float else count
    return Labels("multiclass", y[:, 0].astype(np.int64), outputs, list(range(count)))


def _vector(width: int, _inputs: Tree, targets: Tree) -> list[float]:
    if not isinstance(targets, Tensor) or targets.numel() != width:
        raise ValueError(f"other items have {width:,} values")
    return targets.flatten().tolist()


def _time_and_event(_inputs: Tree, targets: Tree) -> list[float]:
    values = [value for tensor in trees.tensors_in(targets) for value in tensor.flatten().tolist()]
    if len(values) != 2 or not np.isfinite(values[0]) or values[1] not in (0, 1):
        raise ValueError("task=survival needs a time, and then 1 for an event or 0 if censored")
    return values


def _summarise_mask(_inputs: Tree, mask: Tree) -> list[int]:
    """Return a mask's highest class, whether it has the class 1, and whether it holds 255."""
    if not isinstance(mask, Tensor) or mask.ndim < 2:
        raise ValueError("task=segmentation needs a mask of class numbers")
    mask = mask.double()
    if mask.max() > VOID or (mask % 1 != 0).any():
        raise ValueError(
            f"its values run from {mask.min():g} to {mask.max():g}. task=segmentation needs the "
            "class numbers 0, 1 and so on, as whole numbers below 255"
        )
    is_void = mask == VOID
    return [max(int(mask.masked_fill(is_void, 0).max()), 0), int(1 in mask), int(is_void.any())]


def _highest_token(inputs: Tree, targets: Tree) -> int:
    if not isinstance(targets, Tensor) or targets.ndim != 2 or targets.is_floating_point():
        raise ValueError("task=next_token needs a token's id for each position")
    is_target = targets >= 0
    for ids in trees.tensors_in(inputs):
        is_same = ids.shape == targets.shape and ids[is_target].equal(targets[is_target])
        if is_same and len(targets[is_target].unique()) > 2:
            raise ValueError(
                "they equal the inputs, so the model would only learn to copy. Return the ids "
                "alone, or (ids[:-1], ids[1:])"
            )
    return max(int(ids.max()) for ids in trees.tensors_in((inputs, targets)))
