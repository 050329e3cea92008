"""Which file of configs/model_recipe/ a model needs, where the data's recipe would not train it."""

import pkgutil
from collections.abc import Mapping
from typing import Any

from fedrun.config import catalog

GROUP = "model_recipe"


def recipe_for(config: Mapping[str, Any]) -> str | None:
    """Choose the recipe in code, since Hydra's defaults list cannot depend on other settings."""
    groups = {name: config.get(name) or {} for name in ("model", "data", "task")}
    if not all(isinstance(group, Mapping) for group in groups.values()):
        return None
    traits = catalog.traits_of("model", groups["model"].get("name"))
    if traits.needs_sequences:
        return "sequences"
    return pkgutil.resolve_name(traits.hooks)().choose_recipe(groups)
