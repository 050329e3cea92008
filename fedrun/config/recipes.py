"""Choosing a file of configs/model_recipe/, for a model that the data's recipe would not train."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fedrun.config import catalog

GROUP = "model_recipe"


def find_recipe(config: Mapping[str, Any], user_traits: dict[str, Any]) -> str | None:
    """Choose the recipe in code, since Hydra's defaults list cannot depend on other settings."""
    groups = {name: config.get(name) or {} for name in ("model", "data", "task")}
    if not all(isinstance(group, Mapping) for group in groups.values()):
        return None
    traits = replace(catalog.traits_of("model", groups["model"].get("name")), **user_traits)
    return "sequences" if traits.needs_sequences else traits.load_hooks().choose_recipe(groups)
