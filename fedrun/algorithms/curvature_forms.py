"""Choose the form of the curvature that suits a model's size."""

import torch

from fedrun import Layout, UsageError

_SMALL_MODEL, _LARGEST_FULL = 200, 5000  # trained weights
_NARROW_LAYER, _WIDEST_KRONECKER = 2048, 10_240  # a layer's inputs or outputs
_BYTES_PER_VALUE = 24  # The server keeps what it receives, and works on copies in float64.


def choose_form(asked: str, layout: Layout) -> str:
    """Return "full", "kronecker" or "diagonal". Refuse a form that would take hours to solve."""
    widest = max(_layer_sides(layout), default=0)
    if asked == "auto":
        if layout.size <= _SMALL_MODEL:
            return "full"
        return "kronecker" if widest <= _NARROW_LAYER else "diagonal"
    if asked == "full" and layout.size > _LARGEST_FULL:
        problem = f"algo.curvature=full takes up to {_LARGEST_FULL:,} weights, not {layout.size:,}."
        raise UsageError(problem, {"algo.curvature": "auto"})
    if asked == "kronecker" and widest > _WIDEST_KRONECKER:
        raise UsageError(
            f"algo.curvature=kronecker takes layers of up to {_WIDEST_KRONECKER:,} inputs and "
            f"outputs, and one has {widest:,}.",
            {"algo.curvature": "diagonal"},
        )
    return asked


def count_bytes(form: str, layout: Layout) -> int:
    """Estimate the memory that the server needs for one client's curvature."""
    factors = sum(side**2 for side in _layer_sides(layout))
    values = {"full": layout.size**2, "kronecker": factors, "diagonal": layout.size}
    return _BYTES_PER_VALUE * values[form]


def _layer_sides(layout: Layout) -> list[int]:
    """Return the numbers of outputs and of inputs of each weight matrix."""
    views = layout.views(torch.empty(layout.size, device="meta")).values()
    return [side for view in views if view.ndim > 1 for side in view.flatten(1).shape]
