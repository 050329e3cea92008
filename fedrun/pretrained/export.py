"""Export a fine-tuned model in the form that transformers and peft load."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedrun.data.io import image_processors
from fedrun.data.prepare.scaling import TargetScaling
from fedrun.pretrained.modules import HeadOnTrunk, absorb_target_scale
from fedrun.support import hub

if TYPE_CHECKING:
    from fedrun.runs.stored_run import StoredRun

_PROBLEM_TYPES = {"multilabel": "multi_label_classification", "regression": "regression"}


def export_model(run: "StoredRun", module: Any, folder: Path, merge: bool) -> None:
    """Write a model of transformers or peft, with its tokenizer or image processor.

    An adapter cannot hold a classifier's size and class names. With `merge`, it is therefore added
    to the model's weights, and is also written to a subfolder.
    """
    import peft

    settings, preparation = run.settings, run.preparation
    if scaling := preparation.find(TargetScaling):  # The exported model runs none of our hooks.
        head = module if isinstance(module, HeadOnTrunk) else module.get_submodule(run.head_name)
        absorb_target_scale(head, scaling.mean, scaling.std)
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
        _export_processor(config, folder, source, settings.data.image_size)
    else:
        tokenizer = hub.load("AutoTokenizer", source)
        if task != "next_token":
            [tokenizer.model_max_length] = preparation.input_shape
            tokenizer.padding_side = "right"
            tokenizer.pad_token_id = config.get_text_config().pad_token_id
        tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)


def _export_processor(config: Any, folder: Path, source: str, side: int | None) -> None:
    processor = image_processors.processor_settings(source, side)
    if "pretrained_cfg" in processor:  # timm keeps it in the model's configuration.
        config.pretrained_cfg = processor["pretrained_cfg"]
        config.label_names = list(config.id2label.values())  # Else the source's names are saved.
    else:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "preprocessor_config.json").write_text(json.dumps(processor, indent=2))
