"""Parts that a Python caller passes as objects, or as classes and functions without a module.

Each becomes an attribute of this module, named by a hash of the part's code and state. So a
different object counts as a changed setting, and an equal one can resume the run in a new process.
Runs store these names, so the way of hashing must never change.
"""

import dis
import hashlib
import inspect
import pickle
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from types import CodeType
from typing import Any

from fedrun.errors import UsageError
from fedrun.support.usercode import sources

PREFIX = f"{__name__}."
_INTERNAL_PREFIXES = ("__", "_abc_")  # of the members that Python adds to a class
_registered: dict[str, Callable[..., Any]] = {}


def target_for(part: Any, group: str) -> str:
    is_code = inspect.isclass(part) or inspect.isfunction(part)
    if is_code and _is_importable(part):
        return f"{part.__module__}.{part.__name__}"
    if group == "logger":  # A logger is not copied, so that its owner can read what it collects.
        name = f"{name_of(part)}_{id(part):x}"
        _registered[name] = part if is_code else lambda: part
        return PREFIX + name
    # `deepcopy` would read an array on disk whole, unless it seems to have been copied already.
    on_disk = [x for x in part.values() if is_on_disk(x)] if isinstance(part, Mapping) else []

    def copy(value: Any) -> Any:
        return deepcopy(value, {id(array): array for array in on_disk})

    snapshot = copy(part)
    name = f"{name_of(part)}_{hashlib.sha256(repr(_content(snapshot)).encode()).hexdigest()[:8]}"
    _registered[name] = snapshot if is_code else lambda: copy(snapshot)
    return PREFIX + name


def target_for_datasets(datasets: Any, option: str) -> str:
    """Register a Dataset or a dict of them. It may be huge, so it is neither copied nor hashed.

    The run's data fingerprint tells it from another. `option` is unique within a sweep.
    """
    _registered[f"{option}_0"] = lambda: datasets
    return f"{PREFIX}{option}_0"


def pack(targets: list[str]) -> bytes:
    """Return the objects that these targets name, for `unpack` in another process."""
    names = [target.removeprefix(PREFIX) for target in targets if target.startswith(PREFIX)]
    if not names:
        return b""
    import cloudpickle

    try:
        return cloudpickle.dumps((sys.path, cloudpickle.dumps({n: _registered[n] for n in names})))
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise UsageError(
            f"An object cannot be sent to the other workers: {error}. Set workers=1, or build it "
            "in a function of a module, and pass that function."
        ) from None


def unpack(packed: bytes) -> None:
    if packed:
        folders, registered = pickle.loads(packed)
        sys.path += [folder for folder in folders if folder not in sys.path]
        _registered.update(pickle.loads(registered))


def refers_to(function: Any, model: Any) -> bool:
    """Return whether a function names this model or one of its layers, as a global or otherwise."""
    if not (inspect.isfunction(function) and hasattr(model, "modules")) or inspect.isclass(model):
        return False
    closure = inspect.getclosurevars(function)
    names = set(_globals_read(function.__code__)) & function.__globals__.keys()
    used = [*closure.nonlocals.values(), *(function.__globals__[name] for name in names)]
    return bool(
        set(map(id, [*used, *(function.__defaults__ or ())])) & set(map(id, model.modules()))
    )


def is_on_disk(array: Any) -> bool:
    """Return whether this is a memory-mapped array, or one of h5py or zarr."""
    library = type(array).__module__.partition(".")[0]
    return library in ("h5py", "zarr") or (library, type(array).__name__) == ("numpy", "memmap")


def name_of(part: Any) -> str:
    name = getattr(part, "__name__", type(part).__name__)
    return name if name.isidentifier() and name.isascii() else "custom_code"


def __getattr__(name: str) -> Callable[..., Any]:
    if name.startswith("__"):
        raise AttributeError(name)
    if name not in _registered:
        raise UsageError(
            f"{name.rpartition('_')[0]} was passed from Python as an object, which only that "
            "process has. Pass it to fedrun.run again. For the command line to use a run, pass a "
            "class or a function from a module, and not an object."
        )
    return _registered[name]


def _is_importable(code: Any) -> bool:
    module = inspect.getmodule(code)
    return code.__module__ != "__main__" and getattr(module, code.__name__, None) is code


def _content(value: Any, parents: tuple[int, ...] = ()) -> Any:
    """Describe a value for hashing. Pickles of tensors and sets would differ between processes."""

    def describe(inner: Any) -> Any:
        return _content(inner, (*parents, id(value)))

    if id(value) in parents or inspect.ismodule(value):
        return None
    if value is None or isinstance(value, str | bytes | int | float):
        return value
    if isinstance(value, Mapping):
        return [(describe(key), describe(item)) for key, item in value.items()]
    if isinstance(value, list | tuple | set | frozenset):
        items = [repr(describe(item)) for item in value]
        return items if isinstance(value, list | tuple) else sorted(items)
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, describe(value.co_consts)
    if inspect.isclass(value) or inspect.isfunction(value):
        return describe(_code_content(value))
    if isinstance(value, weakref.ref):  # `nn.LSTM` has some, to its own weights.
        return None
    if is_on_disk(value):
        digest, step = hashlib.sha256(), max(1, len(value) * 2**26 // max(value.nbytes, 1))
        for start in range(0, len(value), step):
            digest.update(value[start : start + step].tobytes())
        return value.shape, digest.hexdigest(), None
    if hasattr(value, "__array__"):
        array = (value.detach().cpu().double() if hasattr(value, "detach") else value).__array__()
        data = repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
        return array.shape, hashlib.sha256(data).hexdigest(), getattr(value, "requires_grad", None)
    state = describe(vars(value)) if hasattr(value, "__dict__") else pickle.dumps(value)
    return describe(type(value)), state


def _code_content(code: Any) -> Any:
    """Describe a class or function by its source or, if it cannot be imported, by its bytecode."""
    if _is_importable(code) or code.__module__ == "builtins":
        return code.__qualname__, sources(f"{code.__module__}.{code.__name__}")
    if inspect.isclass(code):
        members = {
            name: getattr(member, "fget", getattr(member, "__func__", member))
            for name, member in vars(code).items()
            if inspect.isfunction(member) or not name.startswith(_INTERNAL_PREFIXES)
        }
        return code.__bases__, members
    closure = inspect.getclosurevars(code)
    used = dict(closure.globals)
    for name in _globals_read(code.__code__):
        if name in code.__globals__ and not inspect.ismodule(code.__globals__[name]):
            used[name] = code.__globals__[name]
    defaults = code.__defaults__, code.__kwdefaults__
    return code.__code__, *defaults, closure.nonlocals, sorted(used.items())


def _globals_read(code: CodeType) -> Iterator[str]:
    """Yield the globals that the code reads, also in lambdas, which `getclosurevars` misses."""
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            yield instruction.argval
        elif isinstance(instruction.argval, CodeType):
            yield from _globals_read(instruction.argval)
