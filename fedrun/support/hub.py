"""Find the files of a Hugging Face model, and download them if needed.

A model's `source` is a local folder, a name on the Hugging Face hub, or NAME@REVISION.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from fedrun.errors import UsageError, require

DEFAULTS = {
    "images": "timm/resnet18.a1_in1k",
    "text": "sentence-transformers/all-MiniLM-L6-v2",
    "next_token": "distilbert/distilgpt2",
    "chat": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
_FILE_PATTERNS = ["*.json", "*.txt", "*.model", "model*.safetensors"]  # no code and no pickles


def transformers() -> ModuleType:
    require("A Hugging Face model", "pretrained", "transformers", "peft", "timm")
    library = import_module("transformers")
    library.logging.set_verbosity_error()  # It would warn that the head is new, as intended.
    library.logging.disable_progress_bar()
    import_module("fedrun.support.pooled_classifier")  # It lets exported models be loaded.
    return library


def load(auto_class: str, source: str) -> Any:
    loader, folder = getattr(transformers(), auto_class), folder_of(source)
    try:
        return loader.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UsageError(f"model.source={source} cannot be loaded: {first_line(error)}") from None


def folder_of(source: str) -> Path:
    folder = Path(source).expanduser() if is_folder(source) else _snapshot(source)
    if not (folder / "config.json").is_file() or not any(folder.glob("model*.safetensors")):
        raise UsageError(
            f"model.source={source} needs a config.json and a model.safetensors, as "
            "save_pretrained writes them. Weights in other forms could run code, and are not read."
        )
    return folder


def files_in(folder: Path) -> list[Path]:
    return sorted({path for pattern in _FILE_PATTERNS for path in folder.glob(pattern)})


def nested_file(source: str, path: str) -> Path:
    """Return a file from a subfolder of the model. `folder_of` does not download subfolders."""
    if is_folder(source):
        return folder_of(source) / path
    name, revision = name_and_revision(pin_revision(source))
    with _hub_client(source) as client:
        return Path(client.hf_hub_download(name, path, revision=revision))


def is_folder(source: str) -> bool:
    return Path(source).expanduser().is_dir()


def name_and_revision(source: str) -> tuple[str, str | None]:
    if is_folder(source):
        return source, None
    name, _, revision = source.partition("@")
    return name, revision or None


def pin_revision(source: str) -> str:
    """Return a hub source as NAME@COMMIT, whose files never change. Return a folder as it is."""
    if is_folder(source):
        return source
    return f"{name_and_revision(source)[0]}@{folder_of(source).name}"


def downloaded_revisions(name: str) -> list[Path]:
    """Return this model's folders in the hub's local cache. Each is named after its commit."""
    require("A Hugging Face model", "pretrained", "huggingface_hub")
    from huggingface_hub import constants

    repository = Path(constants.HF_HUB_CACHE, f"models/{name}".replace("/", "--"))
    return sorted(repository.glob("snapshots/*"))


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


@cache
def _snapshot(source: str) -> Path:
    name, revision = name_and_revision(source)
    with _hub_client(source) as client:
        folder = client.snapshot_download(
            name, revision=revision, allow_patterns=_FILE_PATTERNS, ignore_patterns=["*/*"]
        )
    return Path(folder)


@contextmanager
def _hub_client(source: str) -> Iterator[ModuleType]:
    """Yield the `huggingface_hub` module, and turn its errors into messages with advice."""
    require("A Hugging Face model", "pretrained", "transformers", "peft", "timm")
    import huggingface_hub
    from huggingface_hub import errors, utils

    if not sys.stderr.isatty():
        utils.disable_progress_bars()
    name, revision = name_and_revision(source)
    try:
        yield huggingface_hub
    except errors.GatedRepoError:
        raise UsageError(
            f"model.source={name} is a gated model. Ask for access at "
            f"https://huggingface.co/{name}, and then run `hf auth login` or set HF_TOKEN."
        ) from None
    except errors.RevisionNotFoundError:
        raise UsageError(
            f"{name} has no revision {revision} on the Hugging Face hub. Choose one of its "
            "branches, tags or commits, or set HF_HOME to a cache that holds this one."
        ) from None
    except Exception as error:  # The client and its HTTP library raise many types of errors.
        option = f" --revision {revision}" if revision else ""
        raise UsageError(
            f"model.source={source} is no folder, and could not be fetched from the Hugging Face "
            f"hub: {first_line(error)}\nCheck the name; a private model needs `hf auth login`. "
            f"Offline, run `hf download {name}{option} --local-dir FOLDER` elsewhere, and give "
            "that folder."
        ) from None
