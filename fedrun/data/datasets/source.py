"""Turn a user's Dataset, or dict of splits and clients, into a `Source`."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from fedrun.config.schema import Data
from fedrun.contracts.tokens import TokenSpec
from fedrun.data.array_keys import keys_as_array, read_keys
from fedrun.data.datasets.batching import Batcher
from fedrun.data.datasets.labels import find_labels, read_every_item
from fedrun.data.examples import Examples, FileFormat, Source, number_clients
from fedrun.data.streaming import randomness
from fedrun.data.streaming.items import ItemReader, Items, Request
from fedrun.errors import UsageError, did_you_mean
from fedrun.support import trees, usercode
from fedrun.support.tags import RESERVED_PREFIXES, SERVER

_Clients = dict[str | None, Any]  # a split's Datasets by client; a single one has the key None


def from_datasets(loaded: Any, config: Data, loaders: int | str) -> Source:
    given = dict(loaded) if isinstance(loaded, Mapping) else {"train": loaded}
    collate = given.pop("collate", None)
    warnings: list[str] = []
    splits = {name: _clients_of(name, given[name], warnings) for name in _split_names(given)}

    batchers = {name: Batcher(config, code) for name, code in _collates(collate, splits).items()}
    datasets = {
        _title(name, client): dataset for name in splits for client, dataset in splits[name].items()
    }
    reader = ItemReader(
        datasets,
        [batchers[name] for name in splits for _ in splits[name]],
        has_collate=collate is not None,
    )
    sizes = [sum(map(len, clients.values())) for clients in splits.values()]
    numbers = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    items = {name: Items.of(reader, part) for name, part in zip(splits, numbers, strict=True)}
    _check_shapes(items)
    train = items["train"]
    labels = find_labels(train, config, loaders)
    ids = _read_client_ids(train, batchers["train"], splits, loaders)
    keys = _read_keys(items, batchers["train"], loaders)

    examples = {}
    for name, rows in items.items():
        client, names = _owners(splits[name], rows, ids)
        examples[name] = Examples(rows, labels.y[rows.numbers], client, names, **keys[name])
    warnings += _doubts(items, splits, config)
    source = Source(labels.task, labels.names, examples["train"], outputs=labels.outputs)
    with randomness.as_in_a_loader_process():
        key = batchers["train"].only_input_key(reader.item(0, key=0))
    file_format = FileFormat(item_inputs=_form(train.first.inputs), item_key=key)
    source = replace(source, file_format=file_format)
    if labels.task == "next_token":
        source = replace(source, tokens=TokenSpec(labels.outputs, None, per_position=True))
    return replace(source.with_splits(examples), warnings=warnings)


def _collates(collate: Any, splits: dict[str, _Clients]) -> dict[str, Any]:
    """Return each split's function, or None for PyTorch's. `collate` may be a dict by split."""
    by_split = collate if isinstance(collate, Mapping) else dict.fromkeys(splits, collate)
    if unknown := by_split.keys() - splits.keys():
        raise UsageError(f"`collate` names {min(unknown)}, which is not a split.")
    chosen = {name: by_split.get(name) for name in splits}
    return {k: usercode.load(v, "collate") if isinstance(v, str) else v for k, v in chosen.items()}


def _doubts(items: dict[str, Items], splits: dict[str, _Clients], config: Data) -> Iterator[str]:
    """Yield a warning for each way in which the scores may not be what the user expects."""
    if not all(rows.is_repeatable for rows in items.values()):
        yield (
            "An item differs each time it is read, though fedrun has seeded every generator that "
            "it can find. So this run cannot be repeated exactly. Draw from torch, numpy.random or "
            "random, or from a generator that is an attribute of the Dataset or its transforms."
        )
    cuts_rows = config.val_fraction or ("test" not in items and config.test_fraction)
    if cuts_rows and items["train"].is_random:
        yield (
            "Held-out rows are cut from the training Dataset, so they are scored with its random "
            "transforms, which are drawn once. Give `test` and `val` Datasets without them."
        )
    trained_on = set(map(id, [*splits["train"].values(), *splits.get(SERVER, {}).values()]))
    for name in [name for name in items if name not in ("train", SERVER)]:
        if trained_on & set(map(id, splits[name].values())):
            yield f"The split {name} holds a Dataset that is trained on, which flatters it."
        if items[name].is_random:
            yield (
                f"The split {name} is scored with a random transform or `collate`, which is drawn "
                "once. To use one in training only, write collate={'train': function}."
            )


def _form(inputs: Any) -> Any:
    """Describe the inputs in JSON, as a text for each tensor, for `fedrun predict`."""
    if isinstance(inputs, Mapping):
        return {str(key): trees.describe(value) for key, value in inputs.items()}
    is_sequence = isinstance(inputs, list | tuple)
    return list(map(trees.describe, inputs)) if is_sequence else trees.describe(inputs)


def _split_names(given: dict[Any, Any]) -> list[str]:
    """Return the names of the splits, with "train" first."""
    if "train" not in given:
        raise UsageError(
            f"The data needs a split 'train', or arrays x_train and y_train. It holds: "
            f"{', '.join(map(str, given)) or 'nothing'}.{did_you_mean('train', map(str, given))} "
            "Give the clients' Datasets as {'train': {NAME: dataset}}."
        )
    for name in given:
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*", name):
            raise UsageError(f"The split {name!r} needs a name of letters, digits, _, . and -.")
        if name in (*RESERVED_PREFIXES, "public"):
            raise UsageError(f"fedrun uses the name '{name}' itself. Give that split another name.")
    return ["train", *(name for name in given if name != "train" and given[name] is not None)]


def _clients_of(name: str, split: Any, warnings: list[str]) -> _Clients:
    if isinstance(split, list | tuple) and split and isinstance(split[0], Dataset | DataLoader):
        split = dict(enumerate(split))
    clients: _Clients = {None: split}
    if isinstance(split, Mapping):
        clients = {str(client): dataset for client, dataset in split.items()}
        if len(clients) < len(split):
            raise UsageError(f"Two clients of {name} have the same name, such as 1 and '1'.")
    for client, dataset in clients.items():
        _check_dataset(_title(name, client), dataset)
    if not any(map(len, clients.values())):
        raise UsageError(f"The split {name} has no items.")
    if empty := [_title(name, client) for client in clients if not len(clients[client])]:
        warnings.append(f"Left out, since they have no items: {', '.join(empty[:10])}.")
    return {client: dataset for client, dataset in clients.items() if len(dataset)}


def _check_dataset(title: str, dataset: Any) -> None:
    if isinstance(dataset, DataLoader):
        raise UsageError(
            f"{title} is a DataLoader, and fedrun draws the batches itself. Give its .dataset, "
            "and any collate_fn as `collate`."
        )
    if isinstance(dataset, tuple) and all(isinstance(x, Tensor | np.ndarray) for x in dataset):
        raise UsageError(f"{title} is a tuple of arrays. Give TensorDataset(x, y) in its place.")
    is_indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if not is_indexed or isinstance(dataset, IterableDataset | Mapping | str):
        raise UsageError(
            f"{title} must be a Dataset with __len__ and __getitem__, not a "
            f"{type(dataset).__name__}. To partition and resume, fedrun reads items by number."
        )


def _title(split: str, client: str | None) -> str:
    return split if client is None else f"{split}[{client!r}]"


def _check_shapes(items: dict[str, Items]) -> None:
    """Batch the sampled items in pairs, and note on the reader whether their shapes vary."""
    train = items["train"]
    reader = train.reader
    batches: list[Any] = []  # the first and the latest
    for rows in items.values():
        for number in rows.sample:
            reader.read(Request(np.array([number])))  # An item that is wrong by itself raises here.
            try:
                batch = reader.read(Request(np.array([rows.numbers[0], number])))
            except UsageError as error:
                reader.shape_error = reader.shape_error or error
            else:
                batches = [*batches[:1], batch[:2]]
                reader.has_fixed_shapes &= trees.can_stack(batches)
    reader.has_fixed_shapes &= reader.shape_error is None


def _read_client_ids(
    train: Items, batcher: Batcher, splits: dict[str, _Clients], loaders: int | str
) -> np.ndarray | None:
    """Return each item's value under the key data.client, if that names the clients."""
    if batcher.config.client is None or None not in splits["train"]:
        return None

    def client_of(item: Any, number: int) -> Any:
        try:
            return batcher.value_of(item, "client")
        except UsageError as error:
            if number >= len(train):  # Held-out items need not name a client.
                return None
            raise UsageError(f"{train.reader.name([number])}: {error}") from None

    return np.array(read_every_item(train, client_of, "clients", loaders), object)


def _read_keys(
    items: dict[str, Items], batcher: Batcher, loaders: int | str
) -> dict[str, dict[str, np.ndarray]]:
    """Return each split's "group" and "time", if data.group or data.time names a key of items."""
    config = batcher.config
    settings = [setting for setting in ("group", "time") if getattr(config, setting)]

    def values_of(item: Any, _number: int) -> list[Any]:
        return [batcher.value_of(item, setting) for setting in settings]

    named: dict[str, np.ndarray] = {}
    if settings:
        values = read_every_item(items["train"], values_of, " and ".join(settings), loaders)
        for setting, column in zip(settings, zip(*values, strict=True), strict=True):
            array = keys_as_array(column)
            named |= {
                f"{getattr(config, setting)}_{name}": array[rows.numbers]
                for name, rows in items.items()
            }
    return read_keys(named, list(items), config, "The Dataset")[0]


def _owners(clients: _Clients, rows: Items, ids: np.ndarray | None) -> tuple[Any, Any]:
    """Return each row's client number and the clients' names, or None twice."""
    if None not in clients:
        return np.repeat(np.arange(len(clients)), [*map(len, clients.values())]), list(clients)
    if ids is None or None in (values := ids[rows.numbers].tolist()):
        return None, None
    return number_clients(np.array(values))
