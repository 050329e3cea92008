"""Tiny pretrained models, made on the spot in a folder named after their kind."""

import json
from pathlib import Path

import timm
import torch
import transformers
from support import speeches
from tokenizers import Tokenizer, models, pre_tokenizers

from fedrun.runs.folder import CONFIG, PREPARATION, RECORD

WORDS = ["<pad>", "<unk>", "<end>", "to", "be", "or", "not", "that", "is"]
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def tiny(kind, seed=0):
    """Returns the settings that train it."""
    torch.manual_seed(seed)
    if kind == "resnet":
        config = transformers.TimmWrapperConfig(architecture="test_resnet", num_labels=3)
        config.pretrained_cfg = timm.get_pretrained_cfg("test_resnet").to_dict()
        transformers.TimmWrapperForImageClassification(config).save_pretrained(kind)
        return f"model=pretrained model.source={kind} precision=fp64 data.image_size=32"
    _text_model(kind).save_pretrained(kind)
    save_tokenizer(kind)
    return f"model=pretrained model.source={kind} precision=fp64 client.batch_size=3"


def _text_model(kind):
    sizes = {"vocab_size": len(WORDS), **SIZES}
    if kind in ("bert", "tuned_bert"):
        config = transformers.BertConfig(intermediate_size=8, **sizes)
        is_tuned = kind == "tuned_bert"
        return (transformers.BertForSequenceClassification if is_tuned else transformers.BertModel)(
            config
        )
    if kind == "distilbert":
        return transformers.DistilBertModel(transformers.DistilBertConfig(hidden_dim=8, **sizes))
    if kind == "t5":
        return transformers.T5Model(transformers.T5Config(d_ff=8, d_kv=8, **sizes))
    if kind == "llama":
        config = transformers.LlamaConfig(intermediate_size=8, eos_token_id=[2, 1], **sizes)
        return transformers.LlamaForCausalLM(config)
    if kind == "gemma":
        config = transformers.Gemma3Config(
            text_config={"intermediate_size": 8, "head_dim": 8, "num_key_value_heads": 1, **sizes},
            vision_config={"intermediate_size": 8, "image_size": 8, "patch_size": 4, **SIZES},
            mm_tokens_per_image=4,
        )
        return transformers.Gemma3ForConditionalGeneration(config)
    config = transformers.GPT2Config(bos_token_id=2, eos_token_id=2, **sizes)
    return transformers.GPT2LMHeadModel(config)


def save_tokenizer(folder, words=WORDS, post_processor=None, **special):
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, words[1]))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    if post_processor:
        tokenizer.post_processor = post_processor
    special = special or {"pad_token": "<pad>", "eos_token": "<end>"}
    transformers.TokenizersBackend(tokenizer_object=tokenizer, **special).save_pretrained(folder)


def declare_pooling(folder, **config):
    """As sentence-transformers does."""
    modules = [{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]
    Path(folder, "modules.json").write_text(json.dumps(modules))
    Path(folder, "1_Pooling").mkdir(exist_ok=True)
    Path(folder, "1_Pooling/config.json").write_text(json.dumps(config))


def classified():
    return f"data=text data.path={speeches()} data.client=role data.split_by=row"


def continued():
    return f"data=shakespeare data.path={speeches()}"


def without_stored_choices(folder):
    """Make a run's folder like those from before the revision and the pooling were recorded."""
    record, preparation = (Path(folder, name) for name in (RECORD, PREPARATION))
    stored = json.loads(record.read_text())
    for key in ("pooling", "processor", "chat_markers", "lora_scale"):
        del stored["settings"]["model"][key]
    record.write_text(json.dumps(stored))
    Path(folder, CONFIG).unlink()
    stored = json.loads(preparation.read_text())
    del stored["pretrained_settings"]
    stored["pretrained"] = stored["pretrained"].partition("@")[0]
    if "tokenizer" in stored:
        stored["tokenizer"] = {"source": stored["pretrained"]}
    preparation.write_text(json.dumps(stored))
