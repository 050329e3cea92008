"""Run a user's module as it is written, but give its convolutions the built-in models' kernels."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fedrun.models.kernels import winograd
from fedrun.models.kernels.patch_conv import SMALL_MAP_SIDE, convolve_small_map, output_size
from fedrun.support.private_torch import is_under_vmap


class FastConvolutions(TorchFunctionMode):
    """Makes the feature maps channels-last, in which a CPU convolves and pools much faster.

    The parameters keep their memory format, and so their order in the flat weights.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.conv2d and not winograd.is_switched_off():
            func = _convolve
        elif func is Tensor.view and not args[0].is_contiguous():
            func = Tensor.reshape  # A channels-last map cannot be viewed as rows.
        elif func is Tensor.view_as:
            func = Tensor.reshape_as
        return func(*args, **(kwargs or {}))


def _convolve(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    if input.ndim != 4:
        return F.conv2d(input, weight, bias, stride, padding, dilation, groups)
    is_batched = is_under_vmap(input) or is_under_vmap(weight)
    if input.is_cpu and not is_batched and (input.stride(1) != 1 or input.shape[1] == 1):
        input = input.clone(memory_format=torch.channels_last)
    kernel, step = weight.shape[-1], stride if isinstance(stride, int) else stride[0]
    options = weight.shape[2:], stride, padding, dilation, groups
    keeps_size = (
        options == ((kernel,) * 2, (step,) * 2, (kernel // 2,) * 2, (1, 1), 1) and kernel % 2
    )
    if not keeps_size or max(output_size((input.shape[2], input.shape[3]), step)) > SMALL_MAP_SIDE:
        return F.conv2d(input, weight, bias, stride, padding, dilation, groups)
    outputs = convolve_small_map(input, weight, step)
    outputs = outputs if bias is None else outputs + bias[:, None, None]
    # Under vmap, PyTorch's normalisation layers can fail on channels-last.
    return outputs.contiguous() if is_batched else outputs
