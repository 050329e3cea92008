"""The hooks of a pretrained model. They import torch late, so that commands start quickly."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedrun.config import catalog
from fedrun.config.schema import Settings
from fedrun.contracts.model import ModelHooks
from fedrun.errors import UsageError
from fedrun.pretrained.pooling import choose_pooling
from fedrun.support import hub

if TYPE_CHECKING:
    from torch import nn

    from fedrun.data.examples import Source
    from fedrun.data.federated import FederatedData
    from fedrun.data.prepare.preparation import Preparation
    from fedrun.data.prepare.tokenizers import Tokenizer
    from fedrun.runs.stored_run import StoredRun

_PROBLEM_TYPES = {"multilabel": "multi_label_classification", "regression": "regression"}


def what_trains(tune: str, is_next_token: bool) -> str:
    """Return the value of `model.tune`, with `auto` replaced by its meaning for this task."""
    if tune != "auto":
        return tune
    return "lora" if is_next_token else "head"


def _is_chat(data: Mapping[str, Any]) -> bool:
    return any(data.get(name) for name in ("prompt", "response", "messages"))


class PretrainedHooks(ModelHooks):
    def choose_recipe(self, config: Mapping[str, Any]) -> str | None:
        data = config["data"]
        is_chat = _is_chat(data)
        is_next_token = is_chat or "next_token" in (data.get("task"), config["task"].get("name"))
        tune = what_trains(config["model"].get("tune", "auto"), is_next_token)
        if is_chat and tune == "lora":
            return "chat"
        prefix = catalog.traits_of("data", data.get("name")).model_recipe_prefix
        if prefix and not is_next_token and tune in ("head", "lora"):
            return prefix + tune
        return tune if tune in ("full", "lora") else None

    def restore_settings(
        self, settings: Settings, stored: Settings, preparation: dict[str, Any]
    ) -> Settings:
        """Reuse the stored revision, pooling and preprocessing, unless the user changed them."""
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
        """Prepare any images, and record the revision, pooling and preprocessing for later use."""
        from fedrun.pretrained import images

        model, pooling = settings.model, settings.model.pooling
        if source.texts is None:
            kind = "images"
            source = source if source.images else images.as_images(source)
        else:
            kind = "next_token" if source.task == "next_token" else "text"
            kind = "chat" if _is_chat(settings.data.options) else kind
        name = hub.pin_revision(model.source or hub.DEFAULTS[kind])
        if kind == "images":
            source = replace(source, images=images.image_input(name, source, settings))
        elif kind == "text":
            pooling = choose_pooling(name, pooling, what_trains(model.tune, is_next_token=False))
        preprocessing = {"processor": model.processor, "chat_markers": model.chat_markers}
        chosen = {"source": name, "pooling": pooling, **preprocessing}
        return replace(source, pretrained_settings=chosen)

    def tokenizer(self, source: "Source", settings: Settings) -> "Tokenizer":
        from fedrun.data.prepare.tokenizers import PretrainedTokenizer

        name = source.pretrained_settings["source"]
        return PretrainedTokenizer(name, settings.model.chat_markers)

    def fingerprint_files(self, settings: Settings, preparation: "Preparation") -> str:
        from fedrun.data.io import cache

        return cache.hash_files(hub.files_in(hub.folder_of(preparation.pretrained)))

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

    def export(self, run: "StoredRun", module: Any, folder: Path, merge: bool) -> None:
        """Write a model of transformers or peft, with its tokenizer or image processor.

        A LoRA adapter cannot store a classifier's size and class names. So `merge` adds the adapter
        to the model's weights, and also writes the adapter alone to a subfolder.
        """
        import peft

        from fedrun.data.prepare.scaling import TargetScaling
        from fedrun.pretrained import images, modules

        settings, preparation = run.settings, run.preparation
        if scaling := preparation.find(TargetScaling):  # The export runs none of our hooks.
            is_head = isinstance(module, modules.HeadOnTrunk)
            head = module if is_head else module.get_submodule(run.head_name)
            modules.absorb_target_scale(head, scaling.mean, scaling.std)
        model = module.library_model()
        config, task = model.config, preparation.task
        if labels := preparation.labels:
            config.id2label = dict(enumerate(map(str, labels)))
            config.label2id = {name: number for number, name in config.id2label.items()}
        if task in _PROBLEM_TYPES:
            config.problem_type = _PROBLEM_TYPES[task]
        if isinstance(model, peft.PeftModel) and merge and task != "next_token":
            model.save_pretrained(folder / "adapter")
            model = model.merge_and_unload()
        source = settings.model.source
        if preparation.images:
            images.export_processor(config, folder, source, settings.data.image_size)
        else:
            tokenizer = hub.load("AutoTokenizer", source)
            if task != "next_token":
                [tokenizer.model_max_length] = preparation.input_shape
                tokenizer.padding_side = "right"
                tokenizer.pad_token_id = config.get_text_config().pad_token_id
            tokenizer.save_pretrained(folder)
        model.save_pretrained(folder)
