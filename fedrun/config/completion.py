"""Tab completion of settings in a shell, through Hydra's plug-ins."""

from argparse import Namespace
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

from hydra.core.plugins import Plugins
from hydra.plugins.completion_plugin import CompletionPlugin

from fedrun.config.compose import Composer
from fedrun.errors import UsageError


def complete(composer: Composer, request: str, parse: Callable[[list[str]], Namespace]) -> None:
    """Carry out a request, which is install=SHELL, uninstall=SHELL or query=SHELL.

    `parse` replaces Hydra's parser of arguments, which fails from Python 3.14 on.
    """
    action, _, shell = request.partition("=")
    plugins: list[Any] = Plugins.instance().discover(CompletionPlugin)
    shells = {plugin.provides(): plugin for plugin in plugins}
    if shell not in shells or action not in ("install", "uninstall", "query"):
        raise UsageError(f"Give -sc install=SHELL, with SHELL one of: {', '.join(shells)}.")
    arguments = [composer.config_name] if action == "query" else []
    with patch("hydra._internal.utils.get_args", parse):
        getattr(shells[shell](composer.loader), action)(*arguments)
