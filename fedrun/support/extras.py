"""Libraries that the base install leaves out."""

from importlib.util import find_spec

from fedrun.errors import UsageError


def require(what: str, extra: str, *modules: str) -> None:
    if missing := [name for name in modules if find_spec(name) is None]:
        raise UsageError(f"{what} needs {missing[0]}. Install it: pip install 'fedrun[{extra}]'")
