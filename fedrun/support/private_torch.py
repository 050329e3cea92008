"""The calls into PyTorch that it does not promise to keep. Each has a test of its own."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

BatchNorm = _BatchNorm  # the base of every kind


def sgd_step(
    weights: list[Tensor],
    gradients: list[Tensor],
    momenta: list[Tensor],
    *,
    lr: float,
    momentum: float,
    decay: float,
) -> None:
    """`torch.optim.SGD`'s fused step. The public function would import the compiler first."""
    torch._fused_sgd_(
        weights,
        gradients,
        momenta,
        weight_decay=decay,
        momentum=momentum,
        lr=lr,
        dampening=0.0,
        nesterov=False,
        maximize=False,
        is_first_step=False,
    )


def adamw_step(
    weights: list[Tensor],
    gradients: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    *,
    steps: list[Tensor],
    lr: float,
    decay: float,
) -> None:
    """`torch.optim.AdamW`'s, with its default β and ε. `steps` count this one too."""
    torch._fused_adamw_(
        weights,
        gradients,
        means,
        squares,
        [],
        steps,
        lr=lr,
        beta1=0.9,
        beta2=0.999,
        weight_decay=decay,
        eps=1e-8,
        amsgrad=False,
        maximize=False,
    )


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    """`Tensor.copy_` for each pair. A GPU takes the pairs of one type in a few kernels."""
    for dtype in dict.fromkeys(target.dtype for target in targets):
        places = [place for place, target in enumerate(targets) if target.dtype == dtype]
        torch._foreach_copy_([targets[at] for at in places], [sources[at] for at in places])


def through_relu(errors: Tensor, outputs: Tensor) -> Tensor:
    """The errors at a ReLU's inputs, in one pass."""
    return torch.ops.aten.threshold_backward(errors, outputs, 0)


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def changes_in_place(tensor: Tensor) -> int:
    """How many the tensor has had."""
    return tensor._version


def is_under_vmap(tensor: Tensor) -> bool:
    return torch._C._functorch.is_batchedtensor(tensor)


def cpu_has_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def abort_group(group: Any) -> None:
    """End a process group without waiting for its other ranks."""
    torch.distributed.distributed_c10d._abort_process_group(group)
