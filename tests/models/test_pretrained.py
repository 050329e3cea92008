"""With tiny models made on the spot, but for the last test."""

import csv
import io
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from every_path import assert_same_on_every_path
from plain import batches
from support import (
    assert_close,
    assert_same_results,
    assert_same_run,
    cli,
    data_of,
    metrics_of,
    refused,
    settings_of,
    simulate,
    slow,
    small_cifar,
    speeches,
)
from tiny_models import WORDS, classified, continued, declare_pooling, tiny, without_stored_choices

import fedrun
from fedrun.contracts.tokens import TokenSpec
from fedrun.errors import UsageError
from fedrun.parts import build
from fedrun.pretrained.modules import FineTuned
from fedrun.pretrained.pooling import choose_pooling
from fedrun.runs.stored_run import StoredRun


def test_a_lora_round_equals_a_plain_loop_of_peft_and_adamw():
    line = f"{classified()} {tiny('bert')} model.tune=lora model.rank=2 client.weight_decay=0.1"
    line += " model_recipe=lora model.pooling=classifier"
    first, run = fedrun.run([*line.split(), "rounds=0"]), simulate(f"{line} rounds=1")
    data, config = run.experiment.data, run.experiment.settings.client
    mean = {}
    for client, size in enumerate(data.sizes):
        base = transformers.AutoModelForSequenceClassification.from_pretrained("bert").double()
        model = peft.PeftModel.from_pretrained(base, first.folder / "adapter", is_trainable=True)
        trained = {name: value for name, value in model.named_parameters() if value.requires_grad}
        optimizer = torch.optim.AdamW(trained.values(), config.lr, weight_decay=0.1)
        rows = data.examples_of([client])
        for batch in batches(config, 1, client, size):
            x, y = torch.tensor(rows.x)[batch].long(), torch.tensor(rows.y)[batch]
            optimizer.zero_grad()
            logits = model.eval()(input_ids=x.clamp(min=0), attention_mask=x >= 0).logits
            F.cross_entropy(logits, y).backward()
            optimizer.step()
        for name, value in trained.items():
            mean[f"model.{name}"] = mean.get(f"model.{name}", 0) + value * size / data.sizes.sum()
    assert_close(run.model, mean, 1e-9)
    assert run.metrics[1]["comm/up_bytes"] == 3 * sum(value.nbytes for value in mean.values())


def test_a_scaled_lora_round_equals_ordinary_lora_at_a_smaller_rate():
    line = f"{classified()} {tiny('bert')} model.tune=lora model.lora_scale=0.5 client.lr=0.1"
    line += " server.optimizer=sgd partition=iid partition.clients=1"
    first, run = (fedrun.run([*line.split(), f"rounds={n}", f"name=r{n}"]) for n in (0, 1))
    lora, data = first.model().model.base_model.model.bert, data_of(line)
    rows = data.examples_of([0])
    x, y = torch.tensor(rows.x[:, :5]).long(), torch.tensor(rows.y)

    def pooled():
        states = lora(x.clamp(min=0), x >= 0).last_hidden_state
        return torch.stack([row[ids >= 0].mean(0) for row, ids in zip(states, x, strict=True)])

    std, mean = torch.std_mean(pooled().detach(), 0, correction=0)
    head = torch.nn.Linear(16, 2).double()
    head.load_state_dict({"weight": torch.zeros(2, 16), "bias": torch.zeros(2)})
    matrices = [value for value in lora.parameters() if value.requires_grad]
    groups = [{"params": head.parameters()}, {"params": matrices, "lr": 0.1 * 0.5**2}]
    optimizer = torch.optim.SGD(groups, 0.1, momentum=0.9)
    for batch in batches(settings_of(line).client, 1, 0, len(x)):
        optimizer.zero_grad()
        F.cross_entropy(head((pooled() - mean) / (4 * std))[batch], y[batch]).backward()
        optimizer.step()
    assert matrices[-1].abs().max() > 1e-4
    assert_close(run.model()(x), head((pooled() - mean) / (4 * std)), 1e-9)


def test_loras_default_finds_rare_tags_as_the_head_does():
    rng, rows = np.random.default_rng(0), ["role,text,label"]
    for number in range(240):
        words = rng.choice(WORDS[3:], 2, replace=False, p=[0.4, 0.3, 0.1, 0.1, 0.05, 0.05])
        rows.append(f"c{number % 20},{' '.join(words)},{'|'.join(words)}")
    Path("tags.csv").write_text("\n".join(rows))
    line = "data=text data.path=tags.csv data.client=role data.test_fraction=0.3 model=pretrained"
    tiny("bert")
    line += " model.source=bert rounds=10 eval.every=10 cohort=4"
    head, lora = (
        simulate(f"{line} model.tune={tune}").metrics[-1]["test/macro_f1"]
        for tune in ("head", "lora")
    )
    assert head > 0.7 and lora > head - 0.1


POOLINGS = {
    "mean_tokens": lambda states: states.mean(0),
    "cls_token": lambda states: states[0],
    "max_tokens": lambda states: states.amax(0),
    "lasttoken": lambda states: states[-1],
    "mean_sqrt_len_tokens": lambda states: states.sum(0) / len(states) ** 0.5,
    "weightedmean_tokens": lambda states: torch.tensor(
        np.average(states, 0, np.arange(1, len(states) + 1)), dtype=states.dtype
    ),
}


@pytest.mark.parametrize(
    ("kind", "declared"),
    [*(("bert", mode) for mode in [None, *POOLINGS]), ("distilbert", None), ("t5", None)],
)
def test_a_head_reads_the_sources_pooling_or_else_the_mean(kind, declared):
    settings = settings_of(tiny(kind))
    if declared:
        declare_pooling(kind, **{f"pooling_mode_{mode}": mode == declared for mode in POOLINGS})
    spec = TokenSpec(len(WORDS), -1, per_position=False)
    trunk = build.call(settings.model, outputs=2, token_spec=spec, is_multilabel=False).trunk
    encoder = transformers.AutoModel.from_pretrained(kind).requires_grad_(False)
    encoder, pool = (
        encoder.encoder if kind == "t5" else encoder,
        POOLINGS[declared or "mean_tokens"],
    )
    wanted = [pool(encoder(torch.tensor([ids]))[0][0]) for ids in ([3, 4, 5, 6], [7, 8])]
    assert_close(trunk(torch.tensor([[3, 4, 5, 6], [7, 8, -1, -1]])), torch.stack(wanted), 1e-5)


def test_transformers_classifier_stays_where_no_layer_of_it_is_frozen_untrained():
    for kind, tune in [("tuned_bert", "head"), ("gpt", "head"), ("bert", "full")]:
        tiny(kind)
        assert choose_pooling(kind, "auto", tune) == "classifier"
    declare_pooling("gpt", pooling_mode="weightedmean")
    assert choose_pooling("gpt", "auto", "full") == "weighted_mean"
    declare_pooling("gpt", pooling_mode=["cls", "mean"])
    with pytest.raises(UsageError, match="pools by cls and mean"):
        choose_pooling("gpt", "auto", "head")


@pytest.mark.parametrize(
    ("kind", "tune"),
    [
        *((kind, tune) for kind in ("bert", "resnet") for tune in ("head", "lora", "full")),
        ("gpt", "lora"),
        ("llama", "head"),  # with a list of tokens that end a text
        ("gemma", "head"),  # with a nested configuration
    ],
)
def test_the_exported_model_and_predict_give_the_logged_loss(kind, tune, capsys, monkeypatch):
    data = f"{small_cifar(20)} partition.clients=2 data.augment=false client.epochs=1"
    text = f"{classified()} data.max_length=3 data.test_fraction=0.3"
    line = f"{data if kind == 'resnet' else text} {tiny(kind)} model.tune={tune}"
    assert cli(f"{line} rounds=2 name=run") == cli("export outputs/run out") == 0
    loss, data = metrics_of("outputs/run")[-1]["test/loss"], data_of(line)
    test, y = data.held_out["test"], torch.tensor(data.held_out["test"].y)
    if kind == "resnet":
        auto = transformers.AutoModelForImageClassification
        given = {"pixel_values": data.images(torch.tensor(test.x), torch.float64)}
        processor = transformers.AutoImageProcessor.from_pretrained("out")
        assert processor(test.x[0]).pixel_values.shape == (1, 3, 32, 32)
        np.save(new := "new.npy", test.x)
    else:
        auto = transformers.AutoModelForSequenceClassification
        lines = speeches().read_text().splitlines()
        lines = [lines[0], *(lines[1 + row] for row in data.source_rows["test"])]
        tokenizer = transformers.AutoTokenizer.from_pretrained("out")
        texts = [line.split(",")[1] for line in lines[1:]]
        given = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
        Path(new := "new.csv").write_text("\n".join(lines))
    model = auto.from_pretrained("out", dtype=torch.float64)
    assert F.cross_entropy(model(**given).logits, y).item() == pytest.approx(loss)
    assert list(model.config.id2label.values()) == [str(label) for label in data.labels]
    assert Path("out/adapter/adapter_config.json").exists() == (tune == "lora")

    capsys.readouterr()
    monkeypatch.chdir("out")  # The source's folder is relative to where the run began.
    assert cli(f"predict ../outputs/run ../{new}") == 0
    rows = csv.DictReader(io.StringIO(capsys.readouterr().out))
    chances = [float(row[f"p_{data.labels[label]}"]) for row, label in zip(rows, y, strict=True)]
    assert -np.log(chances).mean() == pytest.approx(loss)


@pytest.mark.parametrize("tune", ["head", slow("lora")])
def test_the_draws_are_converted_as_the_weights_are_when_the_scaling_is_folded_in(tune):
    line = f"{classified()} {tiny('bert')} model.tune={tune} algo=laplace eval.samples=3 rounds=1"
    result, test = fedrun.run(line.split()), data_of(line).held_out["test"]
    mean = result.posterior(3)(torch.tensor(test.x).long()).softmax(2).mean(0)
    loss = F.nll_loss(mean.log(), torch.tensor(test.y))
    assert loss.item() == pytest.approx(result.metrics[-1]["posterior/loss"])


def test_a_pooled_classifiers_adapter_loads_on_the_source_and_its_export_is_a_source():
    line = f"{classified()} {tiny('bert')} model.tune=lora model.lora_scale=0.1 rounds=1"
    assert cli(f"{line} name=run") == cli("export outputs/run out") == 0
    base = transformers.AutoModelForTokenClassification.from_pretrained("bert", num_labels=2)
    theirs, x = peft.PeftModel.from_pretrained(base, "outputs/run/adapter"), torch.tensor([[3, 4]])
    assert_close(theirs(x).logits.mean(1), StoredRun(Path("outputs/run")).model()(x).float(), 1e-4)
    assert cli(f"{line} model.source=out name=again") == 0


@pytest.mark.slow
def test_an_exported_pooled_classifier_runs_in_a_pipeline_without_fedrun():
    line = f"{classified()} {tiny('distilbert')} model.tune=lora rounds=2 name=run"
    assert cli(line) == cli("export outputs/run out") == 0
    program = """
import sys, transformers
sys.modules["fedrun"] = None
classify = transformers.pipeline("text-classification", "out", trust_remote_code=True)
print(classify(["to be", "or not to"], batch_size=2)[0]["score"])
"""
    environment = os.environ | {"HF_HOME": "home", "HF_HUB_OFFLINE": "1"}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment)
    wanted = StoredRun(Path("outputs/run")).model()(torch.tensor([[3, 4]])).softmax(1).max()
    assert float(printed) == pytest.approx(wanted.item(), abs=1e-5)


def test_a_run_that_stored_no_pooling_keeps_transformers_classifier(capsys):
    line = f"{classified()} {tiny('bert')} model.pooling=classifier eval.every=1"
    assert cli(f"{line} rounds=3 name=whole") == cli(f"{line} rounds=1 name=run") == 0
    without_stored_choices("outputs/run")
    branch = f"{classified()} {tiny('bert')} eval.every=1 start_from=outputs/run rounds=3"
    assert cli(f"{branch} name=branch") == cli("resume outputs/run rounds=2") == 0
    assert cli("resume outputs/run rounds=3") == 0
    assert_same_run("outputs/run", "outputs/whole")
    assert_same_run("outputs/branch", "outputs/whole")
    assert "lora_scale" in refused(f"{branch} model.tune=lora", capsys)


@pytest.mark.slow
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


@pytest.mark.parametrize("tune", ["head", "lora"])
def test_under_privacy_no_row_decides_how_the_trunks_outputs_are_scaled(tune):
    line = f"{classified()} {tiny('bert')} model.tune={tune} rounds=0 data.test_fraction=0"

    def scaling(more):
        return simulate(f"{line} {more}").experiment.data.preparation.trunk

    assert scaling("data.max_client_size=2") != scaling("")
    assert scaling("data.max_client_size=2 data.protect=true") == scaling("data.protect=true")


@pytest.mark.parametrize("tune", ["head", "full"])
def test_an_exported_regression_predicts_in_the_targets_unit(tune):
    Path("prices.csv").write_text("text,label\n" + "to be,1000.5\nor not,3000\n" * 10)
    line = f"data=text data.path=prices.csv {tiny('bert')} model.tune={tune} rounds=1"
    result = fedrun.run(f"{line} partition.clients=2 model.pooling=classifier".split())
    assert result.settings["data.scale_targets"] and cli(f"export {result.folder} out") == 0
    exported = transformers.AutoModelForSequenceClassification.from_pretrained("out")
    ids = torch.tensor([[4, 5]])
    assert exported(ids).logits.item() == pytest.approx(result.model()(ids).item(), rel=1e-4)


@pytest.mark.slow
def test_pretrained_models_are_the_same_on_every_path():
    text, more = f"{classified()} {tiny('bert')} rounds=3", f"{continued()} {tiny('gpt')} rounds=3"
    lora = f"{text} model.tune=lora model.freeze_a=true algo=fedper"
    assert_same_on_every_path([text, lora, f"{more} algo=fedpa algo.burn_in_rounds=1"])


def test_a_frozen_trunk_runs_once_for_all_seeds_and_equals_running_it_in_every_step(monkeypatch):
    rows, forward = [], FineTuned.forward
    monkeypatch.setattr(
        FineTuned, "forward", lambda self, x: rows.append(len(x)) or forward(self, x)
    )
    line = f"{small_cifar()} {tiny('resnet')} data.augment=false data.val_fraction=0.2 rounds=1"
    cached, _ = simulate(line), simulate(f"{line} seed=1")
    assert sum(rows) == 50 and cached.experiment.needs.is_linear
    monkeypatch.setattr(
        "fedrun.pretrained.trunk.prepare_head", lambda module, data, _: (module, data)
    )
    assert_close(cached.model, simulate(line).model, 1e-10)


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


@pytest.mark.slow
def test_a_real_trunk_learns_the_digits(real_data):
    run = simulate("model=pretrained data.image_size=32 client.lr=0.01 rounds=30 eval.every=30")
    assert run.metrics[-1]["test/accuracy"] > 0.75


@pytest.mark.parametrize(
    ("kind", "pooling"), [("bert", "mean"), ("bert", "classifier"), ("distilbert", "cls")]
)
def test_an_encoder_is_batched_with_its_padding_masked(kind, pooling):
    line = f"{classified()} {tiny(kind)} model.tune=lora model.pooling={pooling} rounds=1"
    batched = simulate(line)
    assert "clients batched" in batched.path
    assert_same_results(batched, simulate(f"{line} engine.batch_clients=1"), 1e-10)
