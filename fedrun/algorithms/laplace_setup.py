"""What Laplace decides before the first round: the curvature's form, and whether the run fits."""

from typing import NamedTuple

import torch

from fedrun import Layout, Setup, UsageError

_SMALL_MODEL, _LARGEST_FULL = 200, 5000  # trained weights
_NARROW_LAYER, _WIDEST_KRONECKER = 2048, 10_240  # a layer's inputs or outputs
_BYTES_PER_VALUE = 24  # The server keeps what it receives, and works on copies in float64.


class Forms(NamedTuple):
    """The forms for round 1 and for later rounds: "full", "kronecker" or "diagonal"."""

    first: str
    later: str
    is_safe_to_repeat: bool


def choose_forms(asked: str, layout: Layout) -> Forms:
    """Resolve "auto", and refuse a form that would take hours to solve.

    A product of matrices can lie far outside the clients' weights. Unless those matrices are exact,
    as a linear model's full ones are, the error then grows from round to round. A product of
    diagonals keeps each weight between the clients' values.
    """
    shapes = _matrix_shapes(layout)
    is_linear, widest = len(shapes) <= 1, max(map(max, shapes), default=0)
    if asked == "auto":
        if is_linear and layout.size <= _SMALL_MODEL:
            return Forms("full", "full", True)
        return Forms("kronecker" if widest <= _NARROW_LAYER else "diagonal", "diagonal", True)
    if asked == "full" and layout.size > _LARGEST_FULL:
        problem = f"algo.curvature=full takes up to {_LARGEST_FULL:,} weights, not {layout.size:,}."
        raise UsageError(problem, {"algo.curvature": "auto"})
    if asked == "kronecker" and widest > _WIDEST_KRONECKER:
        raise UsageError(
            f"algo.curvature=kronecker takes layers of up to {_WIDEST_KRONECKER:,} inputs and "
            f"outputs, and one has {widest:,}.",
            {"algo.curvature": "diagonal"},
        )
    return Forms(asked, asked, asked == "diagonal" or (asked == "full" and is_linear))


def check_run(setup: Setup, forms: Forms) -> list[str]:
    """Refuse a loss whose curvature cannot be measured, and return any warnings."""
    settings, clients, warnings = setup.settings, len(setup.clients), []
    if setup.task in ("next_token", "segmentation", "survival"):
        raise UsageError(f"Laplace cannot measure the curvature for the task {setup.task}.")
    if settings.client.class_weight != "none":
        problem = "Laplace measures the curvature of the loss without class weights."
        raise UsageError(problem, {"client.class_weight": "none"})
    if settings.cohort_size(clients) < clients:
        warnings.append(
            "Laplace's posterior is that of one round's clients. For all, set cohort=all."
        )
    if settings.rounds > 1 and not forms.is_safe_to_repeat:
        warnings.append(
            f"With algo.curvature={forms.later}, the loss often rises again after a few rounds. "
            "For many rounds, prefer auto or diagonal."
        )
    return warnings


def count_bytes(form: str, layout: Layout) -> int:
    """Estimate the memory that the server needs for one client's curvature."""
    factors = sum(outputs**2 + inputs**2 for outputs, inputs in _matrix_shapes(layout))
    values = {"full": layout.size**2, "kronecker": factors, "diagonal": layout.size}
    return _BYTES_PER_VALUE * values[form]


def _matrix_shapes(layout: Layout) -> list[torch.Size]:
    """Return the numbers of outputs and of inputs of each weight matrix."""
    views = layout.views(torch.empty(layout.size, device="meta")).values()
    return [view.flatten(1).shape for view in views if view.ndim > 1]
