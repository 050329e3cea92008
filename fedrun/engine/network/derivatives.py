"""Differentiate a model along a direction in its weights, and a loss twice in the outputs."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.func import functional_call
from torch.nn.attention import SDPBackend, sdpa_kernel

from fedrun.contracts.part import Named
from fedrun.contracts.task import logits_of
from fedrun.errors import UsageError
from fedrun.models.kernels import winograd

Arguments = tuple[tuple, dict[str, Any]]  # a module's positional and keyword arguments


@contextmanager
def plain_kernels(module: nn.Module) -> Iterator[None]:
    """Switch off the fused kernels, which hide their layers and lack some derivatives."""
    with ExitStack() as stack:
        stack.enter_context(winograd.switched_off())
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        attention = torch.backends.mha
        stack.callback(attention.set_fastpath_enabled, attention.get_fastpath_enabled())
        attention.set_fastpath_enabled(False)
        if any(isinstance(layer, nn.RNNBase) for layer in module.modules()):
            libraries: list[Any] = [torch.backends.mkldnn, torch.backends.cudnn]
            for library in libraries:
                stack.callback(setattr, library, "enabled", library.enabled)
                library.enabled = False
        yield


def linearize(
    module: nn.Module, start: Named, weights: Named, arguments: Arguments
) -> tuple[Tensor, Tensor]:
    """Return the two terms of f(start) + J·(weights − start), where f gives the module's logits."""
    try:
        with plain_kernels(module), forward_ad.dual_level(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`torch.jit.script`")  # PyTorch itself calls that.
            duals = {k: forward_ad.make_dual(start[k], weights[k] - start[k]) for k in start}
            logits = logits_of(functional_call(module, duals, *arguments))
            at_start, change = forward_ad.unpack_dual(logits)
    except NotImplementedError as error:
        cause = str(error).splitlines()[0]
        raise UsageError(f"PyTorch cannot linearise this model: {cause}") from None
    return at_start, torch.zeros_like(at_start) if change is None else change


def hessian_roots(loss: Tensor, logits: Tensor) -> Tensor:
    """Return R, [rows, outputs, outputs], such that RᵀR is the Hessian of each row's loss.

    `loss` is the sum over the rows. Where the loss curves downwards, the curvature counts as 0.
    """
    [gradient] = torch.autograd.grad(loss, logits, create_graph=True)
    gradient = gradient.reshape(len(logits), -1)

    def differentiate(value: Tensor) -> Tensor:
        if not value.requires_grad:  # The loss is piecewise linear.
            return torch.zeros_like(gradient)
        [result] = torch.autograd.grad(value, logits, retain_graph=True, materialize_grads=True)
        return result.reshape_as(gradient)

    if differentiate(gradient[0].square().sum())[1:].nan_to_num().any():
        raise UsageError(
            "The curvature is measured row by row, and this loss compares the rows of a batch. "
            "Choose another algorithm."
        )
    columns = [differentiate(column) for column in gradient.sum(0)]
    hessians = torch.stack(columns, 1).nan_to_num(0, 0, 0)  # A diverged client fails later.
    diagonals = hessians.diagonal(dim1=1, dim2=2)
    if hessians.count_nonzero() == diagonals.count_nonzero():
        return diagonals.clamp(min=0).sqrt().diag_embed()
    values, vectors = torch.linalg.eigh(hessians.double())
    return (values.clamp(min=0).sqrt()[:, :, None] * vectors.mT).to(logits.dtype)
