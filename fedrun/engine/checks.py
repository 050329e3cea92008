"""Whether what a part hands back keeps to its contract."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NoReturn

import torch
from torch import Tensor

from fedrun.contracts.part import Named
from fedrun.contracts.task import Task
from fedrun.errors import UsageError
from fedrun.support.private_torch import changes_in_place


class NotPerClient(UsageError):
    """`client_update` returned something that has no row for each client."""


class HiddenSizes:
    """What a part gets under privacy in place of the clients' sizes: only their number."""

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


@contextmanager
def read_only(tensors: Iterable[Tensor], complaint: str) -> Iterator[None]:
    before = [(tensor, changes_in_place(tensor)) for tensor in tensors]
    yield
    if any(changes_in_place(tensor) != count for tensor, count in before):
        raise UsageError(complaint)


def shapes(named: Named) -> dict[str, list[int]]:
    return {name: list(getattr(value, "shape", ())) for name, value in named.items()}


def check_client_state(state: Named, expected: dict[str, list[int]], what: str) -> None:
    if shapes(state) != expected:
        raise UsageError(
            f"{what} must keep the tensors that client_state or first_client_state declares, "
            f"{expected}, and nothing else. It holds {shapes(state)}."
        )


def check_lasting(state: Named, what: str) -> None:
    for name, value in state.items():
        if not isinstance(value, Tensor):
            raise UsageError(f"{what}['{name}'] must be a tensor, so that it can be checkpointed.")


def check_delta(update: object, shape: tuple[int, ...], hook: str) -> None:
    delta = update.get("delta") if isinstance(update, dict) else None
    if getattr(delta, "shape", None) != shape:
        found = shapes(update) if isinstance(update, dict) else type(update).__name__
        raise UsageError(
            f'{hook} must return a dict whose "delta" has the shape {list(shape)}. It gave {found}.'
        )


def rows_of(update: dict, count: int, start: Tensor) -> Named:
    """What `client_update` returned, as tensors with a row for each of `count` clients."""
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
        is_kept_double = value.dtype == torch.float64 and value.shape != (count, len(start))
        checked[name] = value if is_kept_double else value.to(start.dtype)
    return checked


def random_outputs(targets: Tensor, tokens: int | None) -> Tensor:
    shape, dtype = ((*targets.shape, tokens), None) if tokens else (targets.shape, targets.dtype)
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=dtype)


def couples_rows(task: Task, outputs: Tensor, targets: Tensor) -> bool:
    """Whether some rows' losses or gradients change when the other rows are taken away."""
    for function in (task.loss, task.gradient):
        halves = list(map(function, outputs.chunk(2), targets.chunk(2)))
        if not torch.cat(halves).allclose(function(outputs, targets), 1e-4, 1e-6, equal_nan=True):
            return True
    return task.couples_rows


def check_task(task: Task, outputs: Tensor, targets: Tensor) -> None:
    """On a few rows. A mean in place of rows, or a wrong closed form, would train in silence."""
    name = type(task).__name__
    per_row = {"loss": task.loss(outputs, targets), "sizes": task.sizes(targets)}
    for key, found in shapes(per_row | task.row_metrics(outputs, targets)).items():
        if found != [len(targets)]:
            raise UsageError(
                f"{name}'s {key} has the shape {found} for {len(targets)} rows. It needs one "
                "number for each row, as reduction='none' gives."
            )
    by_autograd = Task.gradient(task, outputs, targets)
    if (task.gradient(outputs, targets) - by_autograd).norm() > 1e-3 * by_autograd.norm():
        raise UsageError(f"{name}.gradient is not the gradient of its loss. Correct or remove it.")
