"""Calling a part's code with its settings. Built-in parts and users' parts are treated alike."""

import inspect
import pkgutil
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from fedrun.config import catalog, values
from fedrun.config.schema import Choice
from fedrun.errors import UsageError, did_you_mean
from fedrun.support import usercode

ChoiceType = TypeVar("ChoiceType", bound=Choice)


def build(choice: Choice, contract: type, **offered: Any) -> Any:
    part = call(choice, **offered)
    if not isinstance(part, contract):
        library = "fedrun" if contract.__module__.startswith("fedrun") else "torch.nn"
        target = f"{choice.config_group}._target_={choice.target}"
        raise UsageError(f"{target} must subclass or give a {library}.{contract.__name__}.")
    return part


def call(choice: Choice, **offered: Any) -> Any:
    """Call the part's code with its settings, and with any `offered` arguments in its signature."""
    code = load(choice)
    if missing := sorted(getattr(code, "__abstractmethods__", ())):
        raise UsageError(f"{choice.target} must define {' and '.join(missing)}.")
    signature = inspect.signature(code)
    arguments = _arguments(choice, code)
    arguments |= {name: value for name, value in offered.items() if name in signature.parameters}
    try:
        signature.bind(**arguments)
    except TypeError as error:
        hint = f" Give each argument as +{choice.config_group}.NAME=VALUE."
        if unknown := arguments.keys() - signature.parameters.keys():
            hint = did_you_mean(min(unknown), signature.parameters) or hint
            if unknown & {"client", "server", "data", "eval"}:
                hint = (
                    " To set another group's keys, begin the file with `# @package _global_`, and "
                    f"indent the part's own keys under `{choice.config_group}:`."
                )
        names = ", ".join(signature.parameters)
        raise UsageError(f"{choice.target}({names}): {error}.{hint}") from None
    return code(**arguments)


def load_function(choice: Choice) -> Callable[..., Any] | None:
    """Return the user's code with its settings bound, if it is a function of two more arguments."""
    code = load(choice)
    if choice.is_built_in or inspect.isclass(code):
        return None
    arguments = _arguments(choice, code)
    if len(_required_arguments(code) - arguments.keys()) != 2:
        return None
    return partial(code, **arguments) if arguments else code


def load_metrics(task: Choice) -> Callable[..., Any] | None:
    """Return the function that task.metrics names, or that the named class or function makes."""
    if (target := applied_by_fedrun(task, "metrics")) is None:
        return None
    code = usercode.load(str(target), "task.metrics")
    return code() if inspect.isclass(code) or not inspect.signature(code).parameters else code


def applied_by_fedrun(choice: Choice, name: str) -> Any:
    """Return a setting that is for any part, or None if the user's code takes it instead."""
    is_taken = not choice.is_built_in and name in inspect.signature(load(choice)).parameters
    return None if is_taken else getattr(choice, name)


def as_applied_by_fedrun(choice: ChoiceType) -> ChoiceType:
    """Return the choice without the settings for any part that the user's code takes instead."""
    options = dict(choice.options)
    for name, setting in catalog.settings_of(choice.config_group).items():
        if setting.for_any_part and name in options:
            options[name] = setting.check(
                f"{choice.config_group}.{name}", applied_by_fedrun(choice, name)
            )
    return replace(choice, options=options)


def load(choice: Choice) -> Callable[..., Any]:
    if choice.is_built_in:
        return pkgutil.resolve_name(choice.target)
    return usercode.load(choice.target, f"{choice.config_group}._target_")


def burn_in_rounds(choice: Choice) -> int | None:
    if choice.is_built_in:
        return choice.burn_in_rounds if "burn_in_rounds" in choice.declaration.settings else None
    code = load(choice)
    parameter = inspect.signature(code).parameters.get("burn_in_rounds")
    default = parameter.default if parameter else None
    return _arguments(choice, code).get("burn_in_rounds", default)


def unused_settings(choice: Choice) -> list[str]:
    """Return the group's keys that are set but are not passed to the user's code."""
    if choice.is_built_in:
        return []
    taken = _arguments(choice, load(choice)) | choice.declaration.settings
    taken |= {k: v for k, v in catalog.settings_of(choice.config_group).items() if v.for_any_part}
    return [f"{choice.config_group}.{name}" for name in choice.options if name not in taken]


def _arguments(choice: Choice, code: Callable[..., Any]) -> dict[str, Any]:
    parameters = inspect.signature(code).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    built_in = catalog.settings_of(choice.config_group)
    arguments = {}
    for name, value in choice.options.items():
        if name in built_in and built_in[name].for_any_part:
            if name not in parameters or value is None:
                continue
        elif not choice.is_built_in and name in choice.declaration.settings:
            continue  # fedrun applies these itself, as it does data.test_fraction.
        # A built-in part's setting may be set for that part alone, as by a recipe.
        is_for_kwargs = takes_any and name in built_in and not built_in[name].group_wide
        if name in parameters or name not in built_in or is_for_kwargs:
            arguments[name] = value
    # A built-in default fills a required argument, but never replaces the code's default.
    inherited = _inherited_defaults(choice.config_group, code)
    for name, parameter in parameters.items():
        if name in arguments or parameter.default is not parameter.empty:
            continue
        setting = built_in.get(name) or values.SCHEMA.get(f"{choice.config_group}.{name}")
        if name in inherited:
            arguments[name] = inherited[name]
        elif setting and setting.group_wide:
            arguments[name] = getattr(choice, name)
    return arguments


def _required_arguments(code: Callable[..., Any]) -> set[str]:
    return {
        name
        for name, parameter in inspect.signature(code).parameters.items()
        if parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }


def _inherited_defaults(group: str, code: Callable[..., Any]) -> dict[str, Any]:
    ancestors = {f"{base.__module__}.{base.__name__}" for base in getattr(code, "__mro__", ())}
    parts = [part for part in catalog.built_in(group).values() if part.target in ancestors]
    return {name: value for part in parts for name, value in part.defaults.items()}
