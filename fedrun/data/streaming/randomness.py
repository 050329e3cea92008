"""Seed a Dataset's random transforms item by item, so that any process gives the same item."""

import random
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset, TensorDataset

_GENERATORS = np.random.RandomState, np.random.Generator, random.Random, torch.Generator
_MAX_DEPTH, _MAX_MEMBERS = 10, 100  # A longer list or dict holds data, and not transforms.


def may_draw(dataset: Any) -> bool:
    """Return false if the Dataset only looks items up. Seeding would take longer than that."""
    if type(dataset) is Subset:
        return may_draw(dataset.dataset)
    if type(dataset) is ConcatDataset:
        return any(map(may_draw, dataset.datasets))
    return not (isinstance(dataset, np.ndarray) or type(dataset) is TensorDataset)


def find_generators(dataset: Any) -> list[Any]:
    """Return the generators that a Dataset or its transforms hold, as MONAI's transforms do."""
    found: dict[int, Any] = {}
    level = [dataset]
    for _ in range(_MAX_DEPTH):
        new = {id(value): value for value in level if id(value) not in found}
        found |= new
        level = [member for value in new.values() for member in _members(value)]
    return [value for value in found.values() if isinstance(value, _GENERATORS)]


def _members(value: Any) -> list[Any]:
    if isinstance(value, (type, ModuleType, Tensor, *_GENERATORS)):
        return []
    if isinstance(value, dict | list | tuple):
        members = value.values() if isinstance(value, Mapping) else value
        return list(members) if len(value) <= _MAX_MEMBERS else []
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if not hasattr(value, "__dict__"):
        return []
    of_classes = [member for base in type(value).__mro__ for member in vars(base).values()]
    shared = [member for member in of_classes if isinstance(member, _GENERATORS)]
    owner = [value.__self__] if hasattr(value, "__self__") else []  # of a bound method
    return [*islice(vars(value).values(), _MAX_MEMBERS), *shared, *owner]


def seed_item(key: int, generators: list[Any]) -> None:
    """Seed the global generators and the given ones. Equal seeds would give them equal draws."""
    torch.default_generator.manual_seed(key)
    np.random.seed(key + 2**31)
    random.seed(key)
    for number, generator in enumerate(generators, 1):
        seed = (key + number * 0x9E3779B9) % 2**32
        if isinstance(generator, torch.Generator):
            generator.manual_seed(seed)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        else:
            generator.seed(seed)


@contextmanager
def as_in_a_loader_process() -> Iterator[None]:
    """Use one thread, which fixes the rounding, and leave the model's random draws undisturbed."""
    with ExitStack() as undo:
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(random.setstate, random.getstate())
        if (threads := torch.get_num_threads()) > 1:
            undo.callback(torch.set_num_threads, threads)
            torch.set_num_threads(1)
        undo.enter_context(torch.no_grad())
        yield
