"""Which file of configs/model_recipe/ a model needs, where the data's recipe would not train it."""

from collections.abc import Mapping
from typing import Any

GROUP = "model_recipe"
SEQUENCE_MODELS = ("lstm", "transformer")


def what_trains(tune: str, is_next_token: bool) -> str:
    """`model.tune`, with `auto` settled."""
    if tune != "auto":
        return tune
    return "lora" if is_next_token else "head"


def recipe_for(config: Mapping[str, Any]) -> str | None:
    """It depends on other settings than the group's choice, so a defaults list cannot say it."""
    model, data, task = (config.get(group) or {} for group in ("model", "data", "task"))
    if not all(isinstance(group, Mapping) for group in (model, data, task)):
        return None
    if model.get("name") in SEQUENCE_MODELS:
        return "sequences"
    if model.get("name") != "pretrained":
        return None
    is_next_token = "next_token" in (data.get("task"), task.get("name"))
    tune = what_trains(model.get("tune", "auto"), is_next_token)
    if data.get("name") == "text" and not is_next_token and tune in ("head", "lora"):
        return f"text_{tune}"
    return tune if tune in ("full", "lora") else None
