"""Set the global state of the process for a run, and restore it afterwards for the caller."""

import ctypes
import os
import platform
import random
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from fedrun.errors import FedrunError
from fedrun.support import console, usercode

# These come from torch's CPU allocator, from C++, from CUDA and NCCL, and from cuBLAS and cuDNN.
_OUT_OF_MEMORY_TEXTS = "can't allocate memory", "bad_alloc", "out of memory", "ALLOC_FAILED"


@contextmanager
def restore_global_state() -> Iterator[None]:
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
        undo.enter_context(torch.random.fork_rng(list(gpus)))
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.enter_context(warnings.catch_warnings())
        undo.callback(_restore_environment, dict(os.environ))
        undo.callback(sys.path.__setitem__, slice(None), list(sys.path))
        undo.callback(usercode.forget)
        undo.enter_context(torch.enable_grad())
        yield


@contextmanager
def torch_settings(device: torch.device, precision: str, threads: int) -> Iterator[None]:
    with ExitStack() as stack:
        # By default glibc returns large freed blocks at once, and each step faults them in again.
        _set_malloc_thresholds(trim=2**30, mmap=2**28)
        # The old thresholds cannot be read. glibc's adaptive ones would rise to these values.
        stack.callback(_set_malloc_thresholds, trim=2**26, mmap=2**25)
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        stack.enter_context(warnings.catch_warnings())
        # vmap warns if it must loop over the clients, which is slower but correct.
        warnings.filterwarnings("ignore", "There is a performance drop because we have not yet")
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            # Autograd's thread starts without a CUDA context, and cuBLAS warns of that.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(deterministic_cuda())
            stack.enter_context(tf32(precision == "tf32"))
        yield


@contextmanager
def deterministic_cuda() -> Iterator[None]:
    """Use deterministic kernels. If an operation has none, warn and continue."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    flags: Any = torch.utils.deterministic
    with ExitStack() as stack:
        was_enabled = torch.are_deterministic_algorithms_enabled()
        warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
        stack.callback(torch.use_deterministic_algorithms, was_enabled, warn_only=warn_only)
        torch.use_deterministic_algorithms(True, warn_only=True)
        # That mode also fills every new tensor with NaN, to show reads of unwritten memory.
        stack.callback(setattr, flags, "fill_uninitialized_memory", flags.fill_uninitialized_memory)
        flags.fill_uninitialized_memory = False
        # The fused kernels of attention have a deterministic backward pass only without warn_only.
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        show_warning = warnings.showwarning

        def explain(message: Warning | str, *args: Any, **kwargs: Any) -> None:
            operation, matched, _ = str(message).partition(" does not have a deterministic")
            if not matched:
                return show_warning(message, *args, **kwargs)
            console.notify(
                f"{operation} has no deterministic kernel on this GPU, so this run will not "
                "repeat or resume bit for bit."
            )

        stack.callback(setattr, warnings, "showwarning", show_warning)
        warnings.showwarning = explain
        yield


@contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    """Set both `allow_tf32` and `fp32_precision`, because `cudnn.flags` fails if they disagree."""
    backends: Any = torch.backends  # The type stubs lack these settings.
    operations = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn

    def set_precisions(matmul: str, conv: str, rnn: str) -> None:
        with warnings.catch_warnings(action="ignore"):  # Some versions deprecate the older one.
            backends.cuda.matmul.allow_tf32 = matmul == "tf32"
            backends.cudnn.allow_tf32 = conv == "tf32"
        for operation, precision in zip(operations, (matmul, conv, rnn), strict=True):
            operation.fp32_precision = precision

    before = [operation.fp32_precision for operation in operations]
    precision = "tf32" if allowed else "ieee"
    set_precisions(precision, precision, precision)
    try:
        yield
    finally:
        set_precisions(*before)


@contextmanager
def explain_out_of_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        cause = str(error).partition("\n")[0]
        raise FedrunError(
            "Out of memory. Lower engine.batch_clients, client.batch_size, cohort or the model's "
            f"size. ({cause})"
        ) from None


def is_out_of_memory(error: Exception) -> bool:
    has_memory_type = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return has_memory_type or any(text in str(error) for text in _OUT_OF_MEMORY_TEXTS)


def _set_malloc_thresholds(trim: int, mmap: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(-1, trim)  # M_TRIM_THRESHOLD
        ctypes.CDLL(None).mallopt(-3, mmap)  # M_MMAP_THRESHOLD


def _restore_environment(before: dict[str, str]) -> None:
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update(before)
