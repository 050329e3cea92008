"""Calling a part's code with its settings. Built-in parts and users' parts go the same way."""

import inspect
import pkgutil
from collections.abc import Callable
from typing import Any

from fedrun.config import catalog, released
from fedrun.config.schema import Choice
from fedrun.errors import UsageError, nearest
from fedrun.parts import usercode


def build(choice: Choice, contract: type, **offered: Any) -> Any:
    part = call(choice, **offered)
    if not isinstance(part, contract):
        library = "fedrun" if contract.__module__.startswith("fedrun") else "torch.nn"
        raise UsageError(
            f"{choice.group}._target_={choice.target} must subclass or give a "
            f"{library}.{contract.__name__}."
        )
    return part


def call(choice: Choice, **offered: Any) -> Any:
    """Call the code with its group's settings, and whichever of `offered` it has a name for."""
    code = load(choice)
    if missing := sorted(getattr(code, "__abstractmethods__", ())):
        raise UsageError(f"{choice.target} must define {' and '.join(missing)}.")
    signature = inspect.signature(code)
    arguments = _arguments(choice, code)
    arguments |= {name: value for name, value in offered.items() if name in signature.parameters}
    try:
        signature.bind(**arguments)
    except TypeError as error:
        hint = f" Give each argument as +{choice.group}.NAME=VALUE."
        if unknown := arguments.keys() - signature.parameters.keys():
            hint = nearest(min(unknown), signature.parameters) or hint
        raise UsageError(
            f"{choice.target}({', '.join(signature.parameters)}): {error}.{hint}"
        ) from None
    return code(**arguments)


def load(choice: Choice) -> Callable[..., Any]:
    if choice.is_built_in:
        return pkgutil.resolve_name(choice.target)
    return usercode.load(choice.target, f"{choice.group}._target_")


def burn_in_rounds(choice: Choice) -> int | None:
    """The algorithm's argument of that name, whether it is built in or the user's."""
    if choice.is_built_in:
        return choice.burn_in_rounds if "burn_in_rounds" in choice.declaration.settings else None
    code = load(choice)
    parameter = inspect.signature(code).parameters.get("burn_in_rounds")
    default = parameter.default if parameter else None
    return _arguments(choice, code).get("burn_in_rounds", default)


def not_taken(choice: Choice) -> list[str]:
    """Built-in parts' settings that are set, and that the user's code has no argument for."""
    if choice.is_built_in:
        return []
    taken = _arguments(choice, load(choice)) | choice.declaration.settings
    return [f"{choice.group}.{name}" for name in choice.options if name not in taken]


def _arguments(choice: Choice, code: Callable[..., Any]) -> dict[str, Any]:
    parameters = inspect.signature(code).parameters
    takes_any = any(own.kind is own.VAR_KEYWORD for own in parameters.values())

    def is_released(name: str) -> bool:
        return released.has_setting(f"{choice.group}.{name}")

    def is_passed(name: str) -> bool:
        if not choice.is_built_in and name in choice.declaration.settings:
            return False  # fedrun applies these itself, as with data.test_fraction.
        if name in parameters or name not in catalog.settings_of(choice.group):
            return True
        # It may be meant for a built-in part, as a recipe's settings are.
        return takes_any and not is_released(name)

    arguments = {name: value for name, value in choice.options.items() if is_passed(name)}
    # A built-in default fills an argument that has none, and never replaces the code's own.
    for name in [name for name, own in parameters.items() if own.default is own.empty]:
        if name in arguments:
            continue
        if name in (inherited := _inherited_defaults(choice.group, code)):
            arguments[name] = inherited[name]
        elif is_released(name):
            arguments[name] = getattr(choice, name)
    return arguments


def _inherited_defaults(group: str, code: Callable[..., Any]) -> dict[str, Any]:
    """Those of the built-in parts that the code subclasses."""
    ancestors = {f"{own.__module__}.{own.__name__}" for own in getattr(code, "__mro__", ())}
    parts = [part for part in catalog.built_in(group).values() if part.target in ancestors]
    return {name: value for part in parts for name, value in part.defaults.items()}
