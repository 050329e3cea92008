"""Check during training that the values which a run's parts return are valid."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NoReturn

import torch
from torch import Tensor

from fedrun.contracts.part import Named
from fedrun.errors import UsageError
from fedrun.support.private_torch import count_inplace_changes


class NotPerClient(UsageError):
    """`client_update` returned something that has no row for each client."""


class HiddenSizes:
    """Replaces the array of client sizes in a private run. Only its length can be read."""

    def __init__(self, clients: int) -> None:
        self._clients = clients

    def __len__(self) -> int:
        return self._clients

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("_") else sizes_are_private("sizes")

    def __getitem__(self, _index: object) -> NoReturn:
        raise sizes_are_private("sizes")


def sizes_are_private(what: str) -> UsageError:
    return UsageError(
        f"A part of this run reads {what}, through which one client's number of rows would move "
        "every update, past what privacy allows. Choose an algorithm and stages that do not."
    )


def rows_are_private(problem: str) -> UsageError:
    return UsageError(
        f"{problem}, and that use of the rows would void the ε of each example's privacy. Choose "
        "another method, or another privacy."
    )


@contextmanager
def read_only(tensors: Iterable[Tensor], message: str) -> Iterator[None]:
    before = [(tensor, count_inplace_changes(tensor)) for tensor in tensors]
    yield
    if any(count_inplace_changes(tensor) != count for tensor, count in before):
        raise UsageError(message)


def shapes(named: Named) -> dict[str, list[int]]:
    return {name: list(getattr(value, "shape", ())) for name, value in named.items()}


def check_client_state(state: Named, expected: dict[str, list[int]], what: str) -> None:
    if shapes(state) != expected:
        raise UsageError(
            f"{what} must keep the tensors that client_state or first_client_state declares, "
            f"{expected}, and nothing else. It holds {shapes(state)}."
        )


def check_only_tensors(state: Named, what: str) -> None:
    for name, value in state.items():
        if not isinstance(value, Tensor):
            raise UsageError(f"{what}['{name}'] must be a tensor, so that it can be checkpointed.")


def check_delta(update: object, shape: tuple[int, ...], hook: str) -> None:
    delta = update.get("delta") if isinstance(update, dict) else None
    if getattr(delta, "shape", None) != shape:
        actual = shapes(update) if isinstance(update, dict) else type(update).__name__
        raise UsageError(
            f'{hook} must return a dict whose "delta" has the shape {list(shape)}, not {actual}.'
        )


def as_client_rows(update: dict, count: int, start: Tensor) -> Named:
    """Check what `client_update` returned, and make each value a tensor with `count` rows."""
    delta = update.get("delta") if isinstance(update, dict) else None
    if count > 1 and getattr(delta, "shape", None) in (start.shape, (1, len(start))):
        raise NotPerClient('client_update must return a "delta" with a row for each client.')
    check_delta(update, (count, len(start)), f"client_update, called for {count} clients,")
    checked = {}
    for name, value in update.items():
        if not isinstance(value, Tensor):
            value = start.new_full((count,), value)
        if value.ndim == 0 and count == 1:
            value = value[None]
        if value.shape[:1] != (count,) or ("/" in name and value.numel() != count):
            raise NotPerClient(
                f"client_update's '{name}' has the shape {list(value.shape)}. It needs a row for "
                f"each of the {count} clients (reduce with dim=1); a tag's row is one number."
            )
        stays_float64 = value.dtype == torch.float64 and value.shape != (count, len(start))
        checked[name] = value if stays_float64 else value.to(start.dtype)
    return checked
