"""Parts that a Python caller passes as objects, or as classes and functions without a module.

Each gets a name in this module that holds a digest of its code and state. So a run with another
object counts as one with other settings, and the same object in a later process resumes it.
"""

import dis
import hashlib
import inspect
import pickle
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from types import CodeType
from typing import Any

from fedrun.errors import UsageError

PREFIX = f"{__name__}."
_PYTHONS_OWN = ("__", "_abc_")  # how such members of a class begin
_given: dict[str, Callable[..., Any]] = {}


def target_for(part: Any, group: str) -> str:
    is_code = inspect.isclass(part) or inspect.isfunction(part)
    if is_code and _is_importable(part):
        return f"{part.__module__}.{part.__name__}"
    if group == "logger":  # It may change and keep anything, and its owner may want to read that.
        name = f"{name_of(part)}_{id(part):x}"
        _given[name] = part if is_code else lambda: part
        return PREFIX + name
    kept = deepcopy(part)
    name = f"{name_of(part)}_{hashlib.sha256(repr(_content(kept)).encode()).hexdigest()[:8]}"
    _given[name] = kept if is_code else lambda: deepcopy(kept)
    return PREFIX + name


def name_of(part: Any) -> str:
    name = getattr(part, "__name__", type(part).__name__)
    return name if name.isidentifier() and name.isascii() else "custom_code"


def __getattr__(name: str) -> Callable[..., Any]:
    if name.startswith("__"):
        raise AttributeError(name)
    if name not in _given:
        raise UsageError(
            f"{name.rpartition('_')[0]} was passed from Python as an object, which only that "
            "process has. Pass it to fedrun.run again, or define it in a module."
        )
    return _given[name]


def _is_importable(code: Any) -> bool:
    module = inspect.getmodule(code)
    return code.__module__ != "__main__" and getattr(module, code.__name__, None) is code


def _content(value: Any, within: tuple[int, ...] = ()) -> Any:
    """Plain values that are the same in every process, as a pickle of tensors or sets is not."""

    def of(inner: Any) -> Any:
        return _content(inner, (*within, id(value)))

    if id(value) in within or inspect.ismodule(value):
        return None
    if value is None or isinstance(value, str | bytes | int | float):
        return value
    if isinstance(value, Mapping):
        return [(of(key), of(own)) for key, own in value.items()]
    if isinstance(value, list | tuple | set | frozenset):
        return (list if isinstance(value, list | tuple) else sorted)(repr(of(own)) for own in value)
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, of(value.co_consts)
    if inspect.isclass(value) or inspect.isfunction(value):
        return of(_code_of(value))
    if hasattr(value, "__array__"):
        array = (value.detach().cpu().double() if hasattr(value, "detach") else value).__array__()
        data = repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
        return array.shape, hashlib.sha256(data).hexdigest(), getattr(value, "requires_grad", None)
    return of(type(value)), of(vars(value)) if hasattr(value, "__dict__") else pickle.dumps(value)


def _code_of(code: Any) -> Any:
    """A notebook keeps no source, so this goes by the compiled form."""
    from fedrun.parts.usercode import sources

    if _is_importable(code) or code.__module__ == "builtins":
        return code.__qualname__, sources(f"{code.__module__}.{code.__name__}")
    if inspect.isclass(code):
        members = vars(code).items()
        own = {k: v for k, v in members if inspect.isfunction(v) or not k.startswith(_PYTHONS_OWN)}
        return code.__bases__, {
            k: getattr(v, "fget", getattr(v, "__func__", v)) for k, v in own.items()
        }
    seen = inspect.getclosurevars(code)
    known = {name: own for name, own in code.__globals__.items() if not inspect.ismodule(own)}
    inner = {name: known[name] for name in _globals_read(code.__code__) if name in known}
    return (
        code.__code__,
        code.__defaults__,
        code.__kwdefaults__,
        seen.nonlocals,
        sorted({**seen.globals, **inner}.items()),
    )


def _globals_read(code: CodeType) -> Iterator[str]:
    """In the lambdas and comprehensions within it too, which `getclosurevars` leaves out."""
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            yield instruction.argval
        elif isinstance(instruction.argval, CodeType):
            yield from _globals_read(instruction.argval)
