"""The process's global state: what a run sets in it, and putting it back for the caller."""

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
from fedrun.parts import usercode
from fedrun.support import console

# What torch's host allocator, C++, CUDA and NCCL, and cuBLAS and cuDNN say in a RuntimeError.
_SIGNS_OF_SHORTAGE = "can't allocate memory", "bad_alloc", "out of memory", "ALLOC_FAILED"


@contextmanager
def left_as_found() -> Iterator[None]:
    """Undo what fedrun, or the user's code within it, does to the process."""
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
def configured(device: torch.device, precision: str, threads: int) -> Iterator[None]:
    """Torch's global settings for one run, put back afterwards."""
    with ExitStack() as stack:
        stack.enter_context(_keeping_freed_memory())
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        stack.enter_context(warnings.catch_warnings())
        # vmap then takes the clients in turn for that operation, which is as right as it can be.
        warnings.filterwarnings("ignore", "There is a performance drop because we have not yet")
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            # Autograd's own thread starts without a CUDA context, and cuBLAS warns of that.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(deterministic_cuda())
            stack.enter_context(tf32(precision == "tf32"))
        yield


@contextmanager
def deterministic_cuda() -> Iterator[None]:
    """Where an operation has no deterministic kernel, the run goes on and says so."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    filling: Any = torch.utils.deterministic
    with ExitStack() as stack:
        stack.callback(
            torch.use_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        torch.use_deterministic_algorithms(True, warn_only=True)
        # That mode also fills every new tensor with NaN, to show reads of unwritten memory.
        stack.enter_context(_set(filling, "fill_uninitialized_memory", False))
        # The fused kernels of attention have a deterministic backward pass only without warn_only.
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        show = warnings.showwarning

        def explain(message: Warning | str, *details: Any) -> None:
            operation, found, _ = str(message).partition(" does not have a deterministic")
            if not found:
                return show(message, *details)
            console.notify(
                f"{operation} has no deterministic kernel on this GPU, so this run will not "
                "repeat or resume bit for bit."
            )

        stack.enter_context(_set(warnings, "showwarning", explain))
        yield


@contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    """Through both of torch's interfaces: `cudnn.flags` raises where the two disagree."""
    backends: Any = torch.backends  # whose stubs lack these settings
    operations = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn

    def choose(matmul: str, conv: str, rnn: str) -> None:
        with warnings.catch_warnings(action="ignore"):  # Some versions deprecate the older one.
            backends.cuda.matmul.allow_tf32 = matmul == "tf32"
            backends.cudnn.allow_tf32 = conv == "tf32"
        for operation, precision in zip(operations, (matmul, conv, rnn), strict=True):
            operation.fp32_precision = precision

    before = [operation.fp32_precision for operation in operations]
    choose(*["tf32" if allowed else "ieee"] * 3)
    try:
        yield
    finally:
        choose(*before)


@contextmanager
def shortage_explained() -> Iterator[None]:
    """For whatever size the checks beforehand could not foresee."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise FedrunError(
            "Out of memory. Lower engine.batch_clients, client.batch_size, cohort or the model's "
            f"size. ({str(error).partition(chr(10))[0]})"
        ) from None


def is_out_of_memory(error: Exception) -> bool:
    is_named = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return is_named or any(sign in str(error) for sign in _SIGNS_OF_SHORTAGE)


@contextmanager
def _keeping_freed_memory() -> Iterator[None]:
    """By default glibc hands large blocks back at once, and every step faults them in again."""

    def thresholds(trim: int, mmap: int) -> None:
        if platform.libc_ver()[0] == "glibc":
            trim_threshold, mmap_threshold = -1, -3
            ctypes.CDLL(None).mallopt(trim_threshold, trim)
            ctypes.CDLL(None).mallopt(mmap_threshold, mmap)

    thresholds(2**30, 2**28)
    try:
        yield
    finally:  # They cannot be read. These are the values that glibc's own would rise to.
        thresholds(2**26, 2**25)


@contextmanager
def _set(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def _restore_environment(before: dict[str, str]) -> None:
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update(before)
