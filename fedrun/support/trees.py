"""Work with trees of tensors: a tensor, or tuples, lists and dicts that hold some."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedrun.support.private_torch import flatten_tree, map_tree

Tree = Any


def tensors_in(tree: Tree) -> list[Tensor]:
    return [leaf for leaf in flatten_tree(tree)[0] if isinstance(leaf, Tensor)]


def map_tensors(function: Callable[[Tensor], Any], tree: Tree) -> Tree:
    """Apply `function` to each tensor, and keep everything else in the tree as it is."""
    if isinstance(tree, Tensor):
        return function(tree)
    return map_tree(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, tree)


def copy(tree: Tree) -> Tree:
    """Copy a batch, since a model or a loss may change its tensors or other objects in place."""
    if isinstance(tree, Tensor):
        return tree.clone()
    return map_tree(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else deepcopy(leaf), tree)


def move(tree: Tree, device: torch.device, dtype: torch.dtype) -> Tree:
    """Put the tree on the device, with its floats in `dtype`. Other objects may have a `to`."""

    def move_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.to(device, dtype if leaf.is_floating_point() else None, non_blocking=True)
        return leaf.to(device) if hasattr(leaf, "to") else leaf

    return map_tree(move_leaf, tree)


def can_stack(trees: Sequence[Tree]) -> bool:
    """Return whether the trees hold only tensors, and agree in structure, shapes and types."""
    forms = []
    for leaves, structure in map(flatten_tree, trees):
        if not all(isinstance(leaf, Tensor) and leaf.layout == torch.strided for leaf in leaves):
            return False
        forms.append((structure, [(leaf.shape, leaf.dtype) for leaf in leaves]))
    return all(form == forms[0] for form in forms)


def stack(trees: Sequence[Tree]) -> Tree:
    return map_tree(lambda *leaves: torch.stack(leaves), *trees)


def concatenate(trees: Sequence[Tree]) -> Tree:
    return map_tree(lambda *leaves: None if leaves[0] is None else torch.cat(leaves), *trees)


def unbind(tree: Tree) -> list[Tree]:
    """Undo `stack`."""
    leaves, structure = flatten_tree(tree)
    return [structure.unflatten(row) for row in zip(*map(Tensor.unbind, leaves), strict=True)]


def describe(tree: Tree) -> str:
    """Describe a tree for a message, such as `(float32[8, 3], {mask: bool[8]})`."""
    if isinstance(tree, Tensor | np.ndarray | np.generic):
        return f"{str(tree.dtype).removeprefix('torch.')}{list(tree.shape)}"
    if isinstance(tree, Mapping):
        return "{" + ", ".join(f"{key}: {describe(value)}" for key, value in tree.items()) + "}"
    if isinstance(tree, list | tuple):
        return f"({', '.join(map(describe, tree[:6]))}{', …' if len(tree) > 6 else ''})"
    return type(tree).__name__
