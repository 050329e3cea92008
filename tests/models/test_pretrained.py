"""With tiny models made on the spot, but for the last test."""

import csv
import io
import sys
from pathlib import Path

import numpy as np
import peft
import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from every_path import assert_same_on_every_path
from PIL import Image
from plain import batches
from support import (
    assert_close,
    assert_same_run,
    cli,
    data_of,
    metrics_of,
    refused,
    simulate,
    small_cifar,
    speeches,
)
from tokenizers import Tokenizer, models, pre_tokenizers

import fedrun
from fedrun.models.pretrained import Tuned

WORDS = ["<pad>", "<unk>", "<end>", "to", "be", "or", "not", "that", "is"]


def tiny(kind, seed=0):
    torch.manual_seed(seed)
    if kind == "resnet":
        config = transformers.TimmWrapperConfig(architecture="test_resnet", num_labels=3)
        config.pretrained_cfg = timm.get_pretrained_cfg("test_resnet").to_dict()
        transformers.TimmWrapperForImageClassification(config).save_pretrained(kind)
        return f"model=pretrained model.source={kind} precision=fp64 data.image_size=32"
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    if kind == "bert":
        config = transformers.BertConfig(vocab_size=9, intermediate_size=8, **sizes)
        transformers.BertModel(config).save_pretrained(kind)
    else:
        config = transformers.GPT2Config(vocab_size=9, bos_token_id=2, eos_token_id=2, **sizes)
        transformers.GPT2LMHeadModel(config).save_pretrained(kind)
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    special = {"pad_token": "<pad>", "eos_token": "<end>"}
    transformers.TokenizersBackend(tokenizer_object=words, **special).save_pretrained(kind)
    return f"model=pretrained model.source={kind} precision=fp64 client.batch_size=3"


def classified():
    return f"data=text data.path={speeches()} data.client=role data.split_by=row"


def continued():
    return f"data=shakespeare data.path={speeches()}"


def test_a_lora_round_equals_a_plain_loop_of_peft_and_adamw():
    line = f"{classified()} {tiny('bert')} model.tune=lora model.rank=2 client.weight_decay=0.1"
    first, run = fedrun.run([*line.split(), "rounds=0"]), simulate(f"{line} rounds=1")
    data, config = run.experiment.data, run.experiment.settings.client
    mean = {}
    for client, size in enumerate(data.sizes):
        base = transformers.AutoModelForSequenceClassification.from_pretrained("bert").double()
        model = peft.PeftModel.from_pretrained(base, first.folder / "adapter", is_trainable=True)
        trained = {name: own for name, own in model.named_parameters() if own.requires_grad}
        optimizer = torch.optim.AdamW(trained.values(), config.lr, weight_decay=0.1)
        rows = data.of_clients([client])
        for batch in batches(config, 1, client, size):
            x, y = torch.tensor(rows.x)[batch].long(), torch.tensor(rows.y)[batch]
            optimizer.zero_grad()
            logits = model.eval()(input_ids=x.clamp(min=0), attention_mask=x >= 0).logits
            F.cross_entropy(logits, y).backward()
            optimizer.step()
        for name, own in trained.items():
            mean[f"model.{name}"] = mean.get(f"model.{name}", 0) + own * size / data.sizes.sum()
    assert_close(run.model, mean, 1e-9)
    assert run.metrics[1]["comm/up_bytes"] == 3 * sum(own.nbytes for own in mean.values())


@pytest.mark.parametrize(
    ("kind", "tune"),
    [
        *((kind, tune) for kind in ("bert", "resnet") for tune in ("head", "lora", "full")),
        ("gpt", "lora"),
        ("gpt", "head"),
    ],
)
def test_the_exported_model_and_predict_give_the_logged_loss(kind, tune, capsys):
    data = f"{small_cifar(20)} partition.clients=2 data.augment=false client.epochs=1"
    line = f"{data if kind == 'resnet' else classified()} {tiny(kind)} model.tune={tune}"
    assert cli(f"{line} rounds=2 name=run") == cli("export outputs/run out") == 0
    loss, data = metrics_of("outputs/run")[-1]["test/loss"], data_of(line)
    test, y = data.held_out["test"], torch.tensor(data.held_out["test"].y)
    if kind == "resnet":
        auto = transformers.AutoModelForImageClassification
        given = {"pixel_values": data.images(torch.tensor(test.x), torch.float64)}
        np.save(new := "new.npy", test.x)
    else:
        auto = transformers.AutoModelForSequenceClassification
        lines = speeches().read_text().splitlines()
        lines = [lines[0], *(lines[1 + row] for row in data.source_rows["test"])]
        tokenizer = transformers.AutoTokenizer.from_pretrained("out")
        given = tokenizer(
            [own.split(",")[1] for own in lines[1:]], padding=True, return_tensors="pt"
        )
        Path(new := "new.csv").write_text("\n".join(lines))
    if tune == "lora":
        base = auto.from_pretrained(kind, num_labels=data.outputs, ignore_mismatched_sizes=True)
        model = peft.PeftModel.from_pretrained(base.double(), "out")
    else:
        model = auto.from_pretrained("out", dtype=torch.float64)
    model.config.pad_token_id = 0
    assert F.cross_entropy(model.eval()(**given).logits, y).item() == pytest.approx(loss)

    capsys.readouterr()
    assert cli(f"predict outputs/run {new}") == 0
    rows = csv.DictReader(io.StringIO(capsys.readouterr().out))
    chances = [float(row[f"p_{data.labels[own]}"]) for row, own in zip(rows, y, strict=True)]
    assert -np.log(chances).mean() == pytest.approx(loss)


def test_a_language_models_adapter_is_all_that_is_stored_and_it_resumes_exactly(capsys):
    line = f"{continued()} {tiny('gpt')} client.lr=0.05 eval.every=1"
    assert cli(f"{line} rounds=3 name=whole") == cli(f"{line} rounds=1 name=run") == 0
    assert cli("resume outputs/run rounds=3") == 0
    assert_same_run("outputs/run", "outputs/whole")
    stored = torch.load("outputs/run/checkpoint.pt")
    assert all("lora_" in name for name in stored["weights"]) and not stored["buffers"]
    rows = metrics_of("outputs/run")
    assert rows[-1]["test/perplexity"] < rows[0]["test/perplexity"]

    base = transformers.AutoModelForCausalLM.from_pretrained("gpt").double()
    x, ours = torch.tensor([[2, 3, 4]]), fedrun.run([*line.split(), "rounds=3", "name=run"]).model()
    theirs = peft.PeftModel.from_pretrained(base, "outputs/run/adapter")
    assert_close(ours(x), theirs(x).logits, 1e-12)

    tiny("gpt", seed=1)
    assert "another pretrained model" in refused("resume outputs/run rounds=4", capsys)
    assert "has changed" in refused("predict outputs/run speeches.csv", capsys)
    assert "other frozen weights" in refused(f"{line} start_from=outputs/run", capsys)


def test_pretrained_models_are_the_same_on_every_path():
    text, more = f"{classified()} {tiny('bert')} rounds=3", f"{continued()} {tiny('gpt')} rounds=3"
    lora = f"{text} model.tune=lora model.freeze_a=true algo=fedper"
    assert_same_on_every_path([text, lora, f"{more} algo=fedpa algo.burn_in_rounds=1"])


def test_a_frozen_trunk_runs_once_for_all_seeds_and_equals_running_it_in_every_step(monkeypatch):
    rows, forward = [], Tuned.forward
    monkeypatch.setattr(Tuned, "forward", lambda own, x: rows.append(len(x)) or forward(own, x))
    line = f"{small_cifar()} {tiny('resnet')} data.augment=false data.val_fraction=0.2 rounds=1"
    cached, _ = simulate(line), simulate(f"{line} seed=1")
    assert sum(rows) == 50 and cached.experiment.network.is_linear
    monkeypatch.setattr("fedrun.engine.setup.without_trunk", lambda module, data, _: (module, data))
    assert_close(cached.model, simulate(line).model, 1e-10)


@pytest.mark.parametrize("shape", [(200, 300), (32, 32)])
def test_images_are_prepared_as_timm_does(shape):
    rng = np.random.default_rng(0)
    image = Image.fromarray(rng.integers(256, size=(6, 6, 3), dtype=np.uint8)).resize(shape)
    line = f"{small_cifar()} {tiny('resnet')} data.image_size=null data.augment=false"
    ours = data_of(line).images(torch.tensor(np.array(image))[None], torch.float32)[0]
    config = timm.data.resolve_data_config(timm.get_pretrained_cfg("test_resnet").to_dict())
    assert_close(ours, timm.data.create_transform(**config)(image), 0.03)  # Pillow rounds to bytes.


def test_what_is_missing_or_unsafe_is_named(capsys, monkeypatch):
    tiny("bert")
    assert "causal" in refused(f"{continued()} model=pretrained model.source=bert", capsys)
    assert "no tokenizer" in refused(f"{classified()} {tiny('resnet')}", capsys)
    assert "model for images" in refused("model=pretrained model.source=bert", capsys)
    assert "texts or images" in refused("data=least_squares model=pretrained", capsys)
    Path("bert/model.safetensors").rename("bert/pytorch_model.bin")
    assert "could run code" in refused(f"{classified()} model=pretrained model.source=bert", capsys)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert "hf download" in refused("model=pretrained model.source=not/there", capsys)
    monkeypatch.setitem(sys.modules, "peft", None)
    assert "fedrun[pretrained]" in refused("model=pretrained model.source=not/there", capsys)


def test_a_real_trunk_learns_the_digits(real_data):
    run = simulate("model=pretrained data.image_size=32 client.lr=0.01 rounds=30 eval.every=30")
    assert run.metrics[-1]["test/accuracy"] > 0.75
