"""Which hooks a part defines, and which of its names look like hooks that nothing calls."""

import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from fedrun.errors import nearest


def overrides(part: object, contract: type, hook: str) -> bool:
    return getattr(getattr(part, hook), "__func__", None) is not getattr(contract, hook)


def dependencies(part: Any, made_by: Callable[..., Any]) -> tuple[str, ...]:
    """What `Part.depends_on` says, or the safe answer for a part that could read anything."""
    is_declared = made_by.__module__.split(".")[0] == part.depends_on.__module__.split(".")[0]
    if not is_declared and "settings" in inspect.signature(made_by).parameters:
        return "rounds", "algo"
    return tuple(part.depends_on())


def unknown_hooks(part: object, contract: type) -> list[str]:
    """A warning for each public name of the user's classes that nothing would ever read."""
    classes = type(part).__mro__
    not_theirs = ("fedrun", "abc", "typing", "builtins")
    theirs = [own for own in classes if own.__module__.partition(".")[0] not in not_theirs]
    known = {name for own in classes if own not in theirs for name in vars(own)}
    known |= inspect.signature(type(part)).parameters.keys()  # a dataclass's fields

    members = [(own, name, value) for own in theirs for name, value in vars(own).items()]
    source = "".join(_source(value) for _, _, value in members)
    owners = "|".join(["self", "cls", r"super\(\)", *(own.__name__ for own in theirs)])
    known |= set(re.findall(rf"\b(?:{owners})\.(\w+)", source))

    hooks = [name for name in dir(contract) if not name.startswith("_")]
    return [
        f"{own.__name__}.{name} has no effect: fedrun.{contract.__name__} has no such hook, and "
        f"the class does not use it.{nearest(name, hooks)} The hooks are {', '.join(hooks)}. "
        "Start a helper's name with _."
        for own, name, _ in members
        if not name.startswith("_") and name not in known
    ]


def _source(member: Any) -> str:
    function = getattr(member, "fget", None) or getattr(member, "func", member)  # of a property
    with suppress(OSError, TypeError):  # not a function, or typed at a prompt
        return inspect.getsource(function)
    return ""
