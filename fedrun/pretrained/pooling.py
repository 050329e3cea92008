"""Chooses the pooling that turns a text model's token vectors into one vector per text."""

import json

from fedrun.errors import UsageError
from fedrun.support import hub

# This maps sentence-transformers' modes, in their old and new spellings, to model.pooling.
_MODES = {
    "mean": "mean",
    "mean_tokens": "mean",
    "cls": "cls",
    "cls_token": "cls",
    "max": "max",
    "max_tokens": "max",
    "lasttoken": "last",
    "weightedmean": "weighted_mean",
    "weightedmean_tokens": "weighted_mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len",
}


def choose_pooling(source: str, pooling: str, tune: str) -> str:
    """Return the value of `model.pooling`, with `auto` replaced by a choice that suits the model.

    `classifier` means transformers' sequence classifier. For most encoders it has a dense layer
    before the head, which helps only if it was pretrained to classify or trains in this run.
    """
    if pooling != "auto":
        return pooling
    if declared := _declared_pooling(source):
        return declared
    library, config = hub.transformers(), hub.load("AutoConfig", source)
    classifies = any("ForSequenceClassification" in name for name in config.architectures or [])
    is_decoder = (
        type(config) in library.MODEL_FOR_CAUSAL_LM_MAPPING
        and type(config) not in library.MODEL_FOR_MASKED_LM_MAPPING
    )
    return "classifier" if classifies or is_decoder or tune == "full" else "mean"


def _declared_pooling(source: str) -> str | None:
    """Return the pooling that a sentence-transformers model declares, or None for other models."""
    listing = hub.folder_of(source) / "modules.json"
    try:
        modules = json.loads(listing.read_bytes()) if listing.exists() else []
        paths = [module["path"] for module in modules if module["type"].endswith(".Pooling")]
        if not paths:
            return None
        config = json.loads(hub.nested_file(source, f"{paths[0]}/config.json").read_bytes())
    except (OSError, ValueError, KeyError) as error:
        raise UsageError(
            f"The pooling of model.source={source} cannot be read: {error}. Name one.",
            {"model.pooling": "mean"},
        ) from None
    prefix = "pooling_mode_"
    flagged = [key.removeprefix(prefix) for key in config if key.startswith(prefix) and config[key]]
    modes = config.get("pooling_mode") or flagged
    mode = modes if isinstance(modes, str) else " and ".join(modes)
    if mode not in _MODES:
        raise UsageError(
            f"model.source={source} pools by {mode}, which model.pooling lacks. Name one pooling.",
            {"model.pooling": "mean"},
        )
    return _MODES[mode]
