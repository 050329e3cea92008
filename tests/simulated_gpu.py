"""A simulated GPU, on which the CUDA path runs without a card.

The CPU does all the arithmetic. A tensor is "on the GPU" if its storage is marked so. Two of
torch's modes keep up that fiction: `_PythonCalls` is what Python code sees of the device, and
`_Kernels` sees each operation below autograd and vmap, and applies CUDA's rules to it.
docs/scaling.md says what this can and cannot show.
"""

import os
import sys
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import Tag, Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten

_VARIABLE = "FEDRUN_TEST_SIMULATED_GPU"  # tells a child process to simulate one too
_PROPERTIES = {"device": torch.device("cuda", 0), "is_cuda": True, "is_cpu": False}
_FROM_HOST_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_FILLING = {aten.fill, aten.fill_, aten.masked_fill, aten.masked_fill_, *_INDEXING}
_WITHOUT_KERNEL = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty}
_WITHOUT_KERNEL |= {aten.new_empty_strided, aten._unsafe_view}


class SimulatedGpu:
    """While this context is open, torch finds one GPU.

    `launches` counts the kernels and graphs that the host has started. `waits` counts how often
    the host had to wait for the GPU, by the line of fedrun and the cause.
    """

    def __init__(self):
        self.launches, self.waits = 0, Counter()
        self.capturing = None  # the graph that is being recorded
        self.creates_on_gpu = False  # whether an operation without tensors makes one there
        self.destination = None  # "cuda" or "cpu", while a tensor is made from the other's
        self._graph_type = type("CUDAGraph", (_Graph,), {"gpu": self})

    def __enter__(self):
        cuda = {
            "is_available": lambda: True,
            "device_count": lambda: 1,
            "get_arch_list": lambda: ["sm_90"],
            "get_device_capability": lambda device=None: (9, 0),
            "get_device_name": lambda device=None: "simulated GPU",
            "get_device_properties": lambda device: SimpleNamespace(total_memory=80e9),
            "is_current_stream_capturing": lambda: self.capturing is not None,
            "synchronize": lambda device=None: self.wait("synchronize"),
            "device": nullcontext,
            "stream": nullcontext,
            "Stream": _Stream,
            "current_stream": _Stream,
            "graph_pool_handle": list,
            "CUDAGraph": self._graph_type,
            "graph": lambda graph, pool=None, *options: graph.capture(pool),
        }
        start_autocast = torch.autocast.__init__

        def autocast_on_cpu(autocast, device_type, *args, **kwargs):
            start_autocast(autocast, "cpu", *args, **kwargs)

        self._stack = ExitStack()
        for context in (
            patch.dict(os.environ, {_VARIABLE: "1"}),
            patch.multiple(torch.cuda, **cuda),
            patch.object(torch.autocast, "__init__", autocast_on_cpu),
            patch.object(torch.backends.cudnn, "is_acceptable", lambda tensor: False),
            _Kernels(self),
            _PythonCalls(self),
        ):
            self._stack.enter_context(context)
        return self

    def __exit__(self, *error):
        self._stack.close()

    @contextmanager
    def unplugged(self):
        """Pause the simulation, which would slow down work on the CPU."""
        self.__exit__()
        try:
            yield
        finally:
            self.__enter__()

    def wait(self, cause):
        self.refuse_in_capture(cause)
        frame = sys._getframe()
        while frame.f_back and not frame.f_globals.get("__name__", "").startswith("fedrun."):
            frame = frame.f_back
        self.waits[f"{frame.f_globals['__name__']}:{frame.f_lineno} {cause}"] += 1

    def transfer(self, to_gpu, non_blocking):
        self.refuse_in_capture("a transfer")
        self.launches += 1
        if not (to_gpu and non_blocking):
            self.wait("upload" if to_gpu else "download")

    def refuse_in_capture(self, cause):
        if self.capturing:
            raise RuntimeError(f"CUDA error: {cause} is not permitted when stream is capturing")


def as_in_the_parent_process():
    return SimulatedGpu() if _VARIABLE in os.environ else nullcontext()


class _PythonCalls(TorchFunctionMode):
    """Answers questions about a tensor's device, and carries out requests for one."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "__get__":
            attribute = getattr(function.__self__, "__name__", "")
            if attribute in _PROPERTIES and _is_on_gpu(args[0]):
                return _PROPERTIES[attribute]
            return function(*args)
        if name == "_parse_to":
            return function(*args, **kwargs)
        if name == "to":
            return self._to(*args, **kwargs)
        if name in ("cpu", "cuda"):
            return self._to(args[0], name)
        if name == "type_as":
            return self._to(*args)

        operands = _tensors([*args, *kwargs.values()])
        on_gpu = any(map(_is_on_gpu, operands))
        if on_gpu and name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy.")
        if on_gpu and name == "tolist":
            self.gpu.wait(name)
        device = "cuda" if on_gpu else "cpu"
        if kwargs.get("device") is not None:
            device = torch.device(kwargs["device"]).type
            if device == "cuda":
                kwargs = kwargs | {"device": "cpu"}
        if name in _FROM_HOST_DATA:
            return self._to(function(*args, **kwargs), device)
        if operands and on_gpu != (device == "cuda"):  # as in zeros_like(x, device=other)
            with patch.object(self.gpu, "destination", device):
                return function(*args, **kwargs)

        # What torch's own code creates during a call lies where the call's tensors do.
        before, self.gpu.creates_on_gpu = self.gpu.creates_on_gpu, device == "cuda"
        try:
            if on_gpu and name == "batch_norm" and args[0].dtype == torch.bfloat16:
                # Under vmap, only the CPU's kernel refuses bf16 inputs with float32 statistics.
                return function(args[0].float(), *args[1:], **kwargs).bfloat16()
            return function(*args, **kwargs)
        finally:
            self.gpu.creates_on_gpu = before

    def _to(self, tensor, *args, copy=False, **kwargs):
        device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
        if tensor.is_meta or (device and device.type == "meta"):
            return tensor.to(*args, copy=copy, **kwargs)
        if args and isinstance(args[0], Tensor):
            to_gpu = _is_on_gpu(args[0])
        else:
            to_gpu = device.type == "cuda" if device else _is_on_gpu(tensor)
        form = {"dtype": dtype, "memory_format": memory_format or torch.preserve_format}
        if to_gpu == _is_on_gpu(tensor):
            return tensor.to(copy=copy, **form)
        self.gpu.transfer(to_gpu, non_blocking)
        with patch.object(self.gpu, "destination", "cuda" if to_gpu else "cpu"):
            return tensor.to(copy=True, **form)


class _Kernels(TorchDispatchMode):
    """Puts each result on the device of its operands, and refuses what CUDA would."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Otherwise torch imports its compiler, and slows every call down.

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            return self._run(operation, args, kwargs or {})

    def _run(self, operation, args, kwargs):
        gpu, kind = self.gpu, operation.overloadpacket
        if kind is aten.lift_fresh and gpu.creates_on_gpu and args[0].ndim:
            gpu.transfer(to_gpu=True, non_blocking=False)  # A list serves as an index.
            return _marked(args[0])
        if operation.is_view or Tag.inplace_view in operation.tags:
            return operation(*args, **kwargs)
        if gpu.destination:
            result = operation(*args, **kwargs)
            return _marked(result) if gpu.destination == "cuda" else result

        operands = _tensors([*args, *kwargs.values()])
        on_host = [tensor for tensor in operands if not _is_on_gpu(tensor)]
        runs_on_gpu = len(on_host) < len(operands) if operands else gpu.creates_on_gpu
        if not runs_on_gpu:
            return operation(*args, **kwargs)
        if on_host and kind is aten.copy_:
            gpu.transfer(_is_on_gpu(args[0]), non_blocking=any(args[2:]))
            return operation(*args, **kwargs)
        self._check(operation, args, kwargs, on_host)
        if Tag.nondeterministic_seeded in operation.tags:
            torch.rand(1)  # A GPU draws other numbers than the CPU does from the same seed.

        if gpu.capturing:
            result = gpu.capturing.record(operation, args, kwargs)
        else:
            result = operation(*args, **kwargs)
            if kind not in _WITHOUT_KERNEL:
                gpu.launches += 1
        for tensor in _tensors([result]):
            _marked(tensor)
        return result

    def _check(self, operation, args, kwargs, on_host):
        kind, tags = operation.overloadpacket, operation.tags
        indices = _tensors(args[1]) if kind in _INDEXING else []
        takes_scalars = Tag.pointwise in tags or kind in _FILLING
        for tensor in on_host:
            is_written = tensor is kwargs.get("out", args[0] if operation._schema.is_mutable else 0)
            is_scalar = takes_scalars and tensor.ndim == 0 and not is_written
            if not (is_scalar or any(tensor is index for index in indices)):
                raise RuntimeError(
                    "Expected all tensors to be on the same device, but found at least two "
                    f"devices, cuda:0 and cpu, in {operation}"
                )
        if kwargs.get("generator") is not None:
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")

        if indices:
            waits = any(index.dtype == torch.bool or not _is_on_gpu(index) for index in indices)
        else:
            waits = Tag.data_dependent_output in tags or Tag.dynamic_output_shape in tags
        if waits or kind is aten._linalg_check_errors:
            self.gpu.wait(kind.__name__)


class _Stream:
    """All work is done at once and in order, so there is nothing to wait for."""

    def wait_stream(self, other):
        pass


@dataclass(frozen=True)
class _Address:
    """Where a tensor lay during a capture. It does not keep that memory alive."""

    storage: StorageWeakRef
    dtype: torch.dtype
    view: tuple  # the offset, the shape and the strides


class _Graph:
    """Repeats operations on the addresses, and with the Python values, that they had at first."""

    gpu: SimulatedGpu

    def __init__(self):
        self._steps = []
        self._made = set()  # the storages that the capture made
        self._snapshots = {}  # the others that it used, each with a copy of what it held before
        self._is_broken = False

    def __del__(self):
        if self.gpu.capturing:
            self.gpu.capturing._is_broken = True

    @contextmanager
    def capture(self, pool):
        self._pool = [] if pool is None else pool  # holds the results of the graph that ran last
        self.gpu.wait("capture")
        self.gpu.capturing = self
        try:
            yield
        finally:
            self.gpu.capturing = None
            with _unobserved():  # A real capture computes nothing.
                for reference, storage in _alive(self._snapshots).items():
                    storage.copy_(self._snapshots[reference])
                self._snapshots.clear()
                _overwrite(self._made)
        if self._is_broken:
            raise RuntimeError("CUDA error: a graph was destroyed while another was captured")

    def record(self, operation, args, kwargs):
        fixed_args = self._fixed(args)
        fixed_kwargs = {name: self._fixed(value) for name, value in kwargs.items()}
        result = operation(*args, **kwargs)
        outputs = [StorageWeakRef(tensor.untyped_storage()) for tensor in _tensors([result])]
        self._made |= set(outputs) - self._snapshots.keys()
        self._steps.append((operation, fixed_args, fixed_kwargs, outputs))
        return result

    def replay(self):
        self.gpu.launches += 1
        with _unobserved():
            _overwrite(self._pool)
            made = {}  # this replay's storage in place of each that the capture made
            for operation, args, kwargs, outputs in self._steps:
                kwargs = {name: _restored(value, made) for name, value in kwargs.items()}
                result = operation(*_restored(args, made), **kwargs)
                for reference, tensor in zip(outputs, _tensors([result]), strict=True):
                    made[reference] = tensor.untyped_storage()
            results = _alive(self._made)
            for reference, storage in results.items():
                storage.copy_(made[reference])
            self._pool[:] = results

    def _fixed(self, value):
        if isinstance(value, list | tuple):
            return [self._fixed(item) for item in value]
        if not isinstance(value, Tensor):
            return value
        if not _is_on_gpu(value):
            return value.clone()
        reference = StorageWeakRef(value.untyped_storage())
        if reference not in self._made and reference not in self._snapshots:
            self._snapshots[reference] = value.untyped_storage().clone()
        view = value.storage_offset(), value.shape, value.stride()
        return _Address(reference, value.dtype, view)


def _restored(value, made):
    """A recorded argument, with tensors in place of its addresses."""
    if isinstance(value, list):
        return [_restored(item, made) for item in value]
    if not isinstance(value, _Address):
        return value
    storage = (made if value.storage in made else _alive([value.storage])).get(value.storage)
    if storage is None:
        raise RuntimeError("CUDA error: a graph uses memory that has been freed")
    return torch.empty(0, dtype=value.dtype).set_(storage, *value.view)


def _alive(references):
    """The storages that have not been freed, by their references."""
    return {
        reference: torch.UntypedStorage._new_with_weak_ptr(reference.cdata)
        for reference in references
        if not reference.expired()
    }


def _overwrite(references):
    for storage in _alive(references).values():
        storage.fill_(0xFF)  # NaN in every floating-point type


@contextmanager
def _unobserved():
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
        yield


def _tensors(values):
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, list | tuple):
            tensors += _tensors(value)
    return tensors


def _memory(tensor):
    """Return the object that is marked as on the GPU: the storage, or a sparse tensor itself."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


def _is_on_gpu(tensor):
    return hasattr(_memory(tensor), "is_on_simulated_gpu")


def _marked(tensor):
    if not tensor.is_meta:
        _memory(tensor).is_on_simulated_gpu = True
    return tensor
