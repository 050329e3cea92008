"""The hooks of a pretrained model. They import torch late, so that commands start quickly."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedrun.config import catalog
from fedrun.config.schema import Settings
from fedrun.contracts.model import ModelHooks
from fedrun.errors import UsageError
from fedrun.support import hub

if TYPE_CHECKING:
    from torch import nn

    from fedrun.data.examples import FederatedData, Source
    from fedrun.data.prepare.preparation import Preparation
    from fedrun.data.prepare.tokenizers import Tokenizer
    from fedrun.runs.stored_run import StoredRun


def what_trains(tune: str, is_next_token: bool) -> str:
    """Return the value of `model.tune`, with `auto` replaced by its meaning for this task."""
    if tune != "auto":
        return tune
    return "lora" if is_next_token else "head"


class PretrainedHooks(ModelHooks):
    """The hooks of model=pretrained. `ModelHooks` says what each one does."""

    def choose_recipe(self, config: Mapping[str, Any]) -> str | None:
        data = config["data"]
        is_next_token = "next_token" in (data.get("task"), config["task"].get("name"))
        tune = what_trains(config["model"].get("tune", "auto"), is_next_token)
        prefix = catalog.traits_of("data", data.get("name")).model_recipe_prefix
        if prefix and not is_next_token and tune in ("head", "lora"):
            return prefix + tune
        return tune if tune in ("full", "lora") else None

    def restore_settings(
        self, settings: Settings, stored: Settings, preparation: dict[str, Any]
    ) -> Settings:
        """Keep the stored revision, pooling and preprocessing, unless the settings differ there."""
        if settings.model.lora_scale != stored.model.lora_scale:
            raise UsageError(
                "The stored run has another model.lora_scale, so its weights would mean something "
                "else here. Use the model, client and server settings in its config.yaml."
            )
        unchanged = {
            key: value
            for key, value in preparation["pretrained_settings"].items()
            if getattr(settings.model, key) == getattr(stored.model, key)
        }
        return replace(settings, model=settings.model.with_options(**unchanged))

    def prepare_inputs(self, source: "Source", settings: Settings) -> "Source":
        from fedrun.pretrained.inputs import prepare_inputs

        tune = what_trains(settings.model.tune, source.task == "next_token")
        return prepare_inputs(source, settings, tune)

    def tokenizer(self, source: "Source", settings: Settings) -> "Tokenizer":
        from fedrun.data.prepare.tokenizers import PretrainedTokenizer

        return PretrainedTokenizer(
            source.pretrained_settings["source"], settings.model.chat_markers
        )

    def fingerprint_files(self, settings: Settings, preparation: "Preparation") -> str:
        from fedrun.data.io import cache

        return cache.hash_files(hub.files_of(preparation.pretrained))

    def prepare_training(
        self, module: "nn.Module", data: "FederatedData", settings: Settings
    ) -> tuple["nn.Module", "FederatedData", bool]:
        from fedrun.pretrained.trunk import prepare_head

        module, data = prepare_head(module, data, settings)
        return module, data, data.is_past_trunk  # Without its trunk, it is a plain linear layer.

    def finish_module(self, module: Any, preparation: "Preparation") -> None:
        if preparation.trunk:
            module.absorb_input_scale(**preparation.trunk)

    def has_adapter(self, settings: Settings, task: str) -> bool:
        return what_trains(settings.model.tune, task == "next_token") == "lora"

    def export(self, run: "StoredRun", module: "nn.Module", folder: Path, merge: bool) -> None:
        from fedrun.pretrained.export import export_model

        export_model(run, module, folder, merge)
