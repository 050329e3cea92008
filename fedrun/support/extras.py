"""Check for optional libraries, and tell the user which pip extra installs them."""

from importlib.util import find_spec

from fedrun.errors import UsageError


def require(feature: str, extra: str, *modules: str) -> None:
    if missing := [name for name in modules if find_spec(name) is None]:
        raise UsageError(f"{feature} needs {missing[0]}. Install it: pip install 'fedrun[{extra}]'")
