"""Refuse to continue a stored run with other settings or other user code."""

import difflib
from pathlib import Path

from fedrun.config import values
from fedrun.config.schema import Settings
from fedrun.config.setting import format_value
from fedrun.errors import UsageError
from fedrun.runs.folder import CODE, Record, format_path, mismatch_error
from fedrun.runs.migrations import REVISION
from fedrun.runs.storage import read_json
from fedrun.support import usercode


def check_settings(folder: Path, record: Record, settings: Settings) -> None:
    """Check that the settings give the stored run's results, and do not end before its round."""
    old, new = (
        values.affecting_results(values.parse(record["settings"])),
        values.affecting_results(settings),
    )
    if changed := [key for key in old | new if old.get(key) != new.get(key)]:
        # If another part was chosen, its name says enough without all of its settings.
        keys = [key for key in changed if key in old and key in new] or changed
        lines = [
            f"{key}: {format_value(old.get(key))} -> {format_value(new.get(key))}" for key in keys
        ]
        if "rounds" in keys:
            lines.append("(client.schedule=cosine and privacy.epsilon depend on rounds)")
        if record["began_in_revision"] < REVISION:
            lines.append(
                "(An earlier release began it, and defaults have changed since. "
                f"fedrun resume {format_path(folder)} continues it with its stored settings.)"
            )
        raise mismatch_error(folder, "other settings", lines)
    if settings.rounds < record["round"]:
        raise UsageError(
            f"{format_path(folder)} is at round {record['round']}, past rounds={settings.rounds}. "
            "Raise rounds, or choose another name."
        )


def check_code(folder: Path, record: Record, code: dict[str, str]) -> None:
    """Check that the user's modules, given as their source by name, equal the stored copies."""
    from fedrun.data.io.cache import fingerprint  # Commands start without NumPy.

    try:
        stored = read_json(folder / CODE)["sources"]
    except UsageError:
        if record["code"] in (None, fingerprint(code)):
            return
        raise mismatch_error(
            folder, "other code of yours", [f"{CODE} is damaged or missing"]
        ) from None
    lines: list[str] = []
    # If a module is not imported any more, the module that imported it shows the change.
    for name, source in code.items():
        if name in stored or not name.endswith(usercode.PACKAGE):
            old, new = stored.get(name, "").splitlines(), source.splitlines()
            titles = f"{name}, as it was", f"{name}, now"
            lines += difflib.unified_diff(old, new, *titles, n=1, lineterm="")
    if lines:
        raise mismatch_error(folder, "other code of yours", lines[:40])
