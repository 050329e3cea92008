"""Finding the hooks that a part overrides, and its names that look like misspelt hooks."""

import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from fedrun.errors import did_you_mean


def overrides(part: object, contract: type, hook: str) -> bool:
    return getattr(getattr(part, hook), "__func__", None) is not getattr(contract, hook)


def dependencies(part: Any, made_by: Callable[..., Any]) -> tuple[str, ...]:
    """Return which of the settings `rounds` and `algo` the part reads, by `part.depends_on()`.

    Assume both if the part takes `settings` and inherits that method from another package.
    """
    is_declared = made_by.__module__.split(".")[0] == part.depends_on.__module__.split(".")[0]
    if not is_declared and "settings" in inspect.signature(made_by).parameters:
        return "rounds", "algo"
    return tuple(part.depends_on())


def unknown_hooks(part: object, contract: type) -> list[str]:
    """Return a warning for each public name in the user's classes that nothing would read."""
    user_classes = []
    known = set(inspect.signature(type(part)).parameters)  # a dataclass's fields
    for base in type(part).__mro__:
        if base.__module__.partition(".")[0] in ("fedrun", "abc", "typing", "builtins"):
            known.update(vars(base))
        else:
            user_classes.append(base)

    # Only the source tells `self.loss` from `batch.loss`; compiled code lists just the name.
    members = [(base, name, value) for base in user_classes for name, value in vars(base).items()]
    source = "".join(_source(value) for _, _, value in members)
    owners = "|".join(["self", "cls", r"super\(\)", *(base.__name__ for base in user_classes)])
    known.update(re.findall(rf"\b(?:{owners})\.(\w+)", source))

    hooks = [name for name in dir(contract) if not name.startswith("_")]
    return [
        f"{base.__name__}.{name} has no effect: fedrun.{contract.__name__} has no such hook, and "
        f"the class does not use it.{did_you_mean(name, hooks)} The hooks are {', '.join(hooks)}. "
        "Start a helper's name with _."
        for base, name, _ in members
        if not name.startswith("_") and name not in known
    ]


def _source(member: Any) -> str:
    function = getattr(member, "fget", None) or getattr(member, "func", member)
    with suppress(OSError, TypeError):
        return inspect.getsource(function)
    return ""
