"""Wrap every call to a private API of PyTorch. Each has a test that fails if the API changes."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_flatten, tree_map

flatten_tree, map_tree = tree_flatten, tree_map  # They know the containers that `vmap` knows.
BatchNormBase = _BatchNorm  # the base class of all BatchNorm layers
Tensors = list[Tensor]

# These are the defaults of `torch.optim.SGD` and `torch.optim.AdamW`.
_SGD: dict = {"dampening": 0.0, "maximize": False, "is_first_step": False}
_ADAMW: dict = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False, "maximize": False}


def sgd_step(
    weights: Tensors,
    grads: Tensors,
    momenta: Tensors,
    *,
    lr: float,
    momentum: float,
    decay: float,
    nesterov: bool = False,
) -> None:
    """Take the fused step of `torch.optim.SGD`. The public function would import the compiler."""
    options: dict = _SGD | {"momentum": momentum, "weight_decay": decay, "nesterov": nesterov}
    torch._fused_sgd_(weights, grads, momenta, lr=lr, **options)


def adamw_step(
    weights: Tensors,
    grads: Tensors,
    means: Tensors,
    squares: Tensors,
    *,
    steps: Tensors,
    lr: float,
    decay: float,
) -> None:
    """Take the fused step of `torch.optim.AdamW`. The counts in `steps` include this step."""
    torch._fused_adamw_(
        weights, grads, means, squares, [], steps, lr=lr, weight_decay=decay, **_ADAMW
    )


def copy_each(targets: Tensors, sources: Tensors) -> None:
    """Copy each source into its target. A GPU copies all pairs of one dtype in a few kernels."""
    for dtype in dict.fromkeys(target.dtype for target in targets):
        indices = [i for i, target in enumerate(targets) if target.dtype == dtype]
        torch._foreach_copy_([targets[i] for i in indices], [sources[i] for i in indices])


def relu_backward(grads: Tensor, outputs: Tensor) -> Tensor:
    """Return the gradients at a ReLU's inputs, given its outputs and the gradients there."""
    return torch.ops.aten.threshold_backward(grads, outputs, 0)


def hooks_of(module: nn.Module) -> list[Any]:
    """Return the hooks that run in a forward or backward pass of the module."""
    kinds = "forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks"
    tables = [getattr(nn.modules.module, f"_global_{kind}") for kind in kinds]
    tables += [getattr(layer, f"_{kind}") for layer in module.modules() for kind in kinds]
    tables += [parameter._backward_hooks or {} for parameter in module.parameters()]
    return [hook for table in tables for hook in table.values()]


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def count_inplace_changes(tensor: Tensor) -> int:
    return tensor._version


def is_under_vmap(tensor: Tensor) -> bool:
    return torch._C._functorch.is_batchedtensor(tensor)


def is_fork_of_cuda_process() -> bool:
    """Return whether this process was forked after CUDA had started, and so cannot use it."""
    return torch.cuda._is_in_bad_fork()


def cpu_has_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def abort_group(group: Any) -> None:
    torch.distributed.distributed_c10d._abort_process_group(group)
