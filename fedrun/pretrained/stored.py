"""A stored run of model=pretrained is opened as it was trained."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from fedrun.config import values
from fedrun.config.schema import Settings
from fedrun.errors import UsageError
from fedrun.runs.folder import PREPARATION, read_record, shown
from fedrun.runs.storage import read_json
from fedrun.support import hub


def with_stored_choices(settings: Settings, folder: Path) -> Settings:
    """The settings with the revision, pooling and preprocessing of the run in `folder`.

    A new branch takes its origin's, except where it has other settings.
    """
    if settings.model.name != "pretrained":
        return settings
    if settings.start_from and not (folder / PREPARATION).exists():
        folder = Path(settings.start_from)
    record = read_record(folder)
    preparation = read_json(folder / PREPARATION) if (folder / PREPARATION).exists() else {}
    if record is None or "pretrained" not in preparation:
        return settings
    model, stored = settings.model, values.parse(record["settings"]).model
    if model.lora_scale != stored.lora_scale:
        raise UsageError(
            f"{shown(folder)} has another model.lora_scale, so its weights would mean something "
            "else here. Use the model, client and server settings in its config.yaml."
        )
    choices = preparation.get("pretrained_settings") or {
        # A folder without these was trained before there were any choices.
        "source": _downloaded_revision(preparation["pretrained"], record["data"]["pretrained"]),
        "pooling": "classifier",
        "processor": False,
        "chat_markers": True,
    }
    kept = {key: choices[key] for key in choices if getattr(model, key) == getattr(stored, key)}
    return replace(settings, model=model.having(**kept))


def _downloaded_revision(source: str, fingerprint: str) -> str:
    """The source with the revision that has these files, if the hub's local cache holds one."""
    from fedrun.data import cache  # not at the top, since commands start without NumPy

    for folder in hub.downloaded_revisions(source):
        if cache.content(hub.files_in(folder)) == fingerprint:
            return f"{source}@{folder.name}"
    return source


def with_found_tokenizer(
    preparation: dict[str, Any], settings: Settings, workdir: Path
) -> dict[str, Any]:
    """With the tokenizer at the run's revision, or in a folder relative to where the run began."""
    if "source" not in preparation.get("tokenizer", {}):
        return preparation
    source = settings.model.source
    source = str(workdir / source) if (workdir / source).is_dir() else source
    return preparation | {"tokenizer": preparation["tokenizer"] | {"source": source}}
