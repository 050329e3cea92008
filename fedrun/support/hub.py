"""A pretrained model's files, from the Hugging Face hub or from a folder."""

import sys
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType

from fedrun.errors import UsageError
from fedrun.support.extras import require

DEFAULTS = {
    "images": "timm/resnet18.a1_in1k",
    "text": "sentence-transformers/all-MiniLM-L6-v2",
    "next_token": "distilbert/distilgpt2",
}
_WANTED = ["*.json", "*.txt", "*.model", "model*.safetensors"]  # no code, and no pickle


def transformers() -> ModuleType:
    require("model=pretrained", "pretrained", "transformers", "peft", "timm")
    library = import_module("transformers")
    library.logging.set_verbosity_error()  # It warns of the new head, which is the point.
    library.logging.disable_progress_bar()
    return library


def folder_of(source: str) -> Path:
    folder = Path(source).expanduser()
    if not folder.is_dir():
        folder = _downloaded(source)
    if not (folder / "config.json").is_file() or not any(folder.glob("model*.safetensors")):
        raise UsageError(
            f"model.source={source} needs a config.json and a model.safetensors, as "
            "save_pretrained writes them. Weights in other forms could run code, and are not read."
        )
    return folder


def files_of(source: str) -> list[Path]:
    return sorted({path for pattern in _WANTED for path in folder_of(source).glob(pattern)})


@cache
def _downloaded(name: str) -> Path:
    require("model=pretrained", "pretrained", "transformers", "peft", "timm")
    from huggingface_hub import snapshot_download, utils

    if not sys.stderr.isatty():
        utils.disable_progress_bars()
    try:
        return Path(snapshot_download(name, allow_patterns=_WANTED, ignore_patterns=["*/*"]))
    except Exception as error:  # The hub's client and its transport each have many kinds.
        raise UsageError(
            f"model.source={name} is no folder, and could not be fetched from the Hugging Face "
            f"hub: {str(error).strip().partition(chr(10))[0]}\nCheck the name. Offline, run "
            f"`hf download {name} --local-dir FOLDER` elsewhere, and give that folder."
        ) from None
