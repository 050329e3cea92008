"""fedrun --cfg"""

from collections.abc import Sequence
from typing import Any

import yaml

from fedrun.config import values
from fedrun.config.compose import Composer
from fedrun.errors import UsageError, nearest
from fedrun.runs.folder import config_text


def show(composer: Composer, overrides: Sequence[str], which: str, package: str | None) -> None:
    """`which` is job, hydra or all, and `package` a dotted key within that."""
    settings = composer.run(overrides).settings
    package = None if package == "_global_" else package
    if which == "job" and not package:
        print(config_text(settings), end="")
        return
    shown: Any = {} if which == "hydra" else values.nested(settings)
    if which != "job":
        shown = {"hydra": composer.hydra_settings(overrides)} | shown
    for key in package.split(".") if package else ():
        if not isinstance(shown, dict) or key not in shown:
            hint = nearest(key, shown) if isinstance(shown, dict) else ""
            raise UsageError(f"--cfg {which} has no {package}.{hint}")
        shown = shown[key]
    if not isinstance(shown, dict | list):
        print(shown)
        return
    heading = f"# @package {package}\n" if package else ""
    print(heading + yaml.safe_dump(shown, sort_keys=False, allow_unicode=True), end="")
