"""Segmentation, survival and instruction tuning, against libraries and closed forms."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest
import tiny_models
import torch
import torch.nn.functional as F
import toy_datasets as toys
import transformers
from lifelines import CoxPHFitter
from lifelines.utils import concordance_index
from PIL import Image
from sklearn import metrics
from support import assert_same_run, cli, data_of, metrics_of, refused
from torch import nn

import fedrun
from fedrun.tasks.survival import Survival, concordance

FEW = {"device": "cpu", "precision": "fp64", "partition.clients": 2, "client.epochs": 1}


def predicted(line, capsys):
    capsys.readouterr()
    assert cli(f"predict {line}") == 0
    return list(csv.DictReader(io.StringIO(capsys.readouterr().out)))


def test_unet_learns_at_its_defaults_and_dice_and_iou_equal_scikit_learns():
    arrays = toys.mask_arrays()
    x, y = arrays["x_train"], arrays["y_train"]
    data = arrays | {"x_test": x, "y_test": y}
    settings = {"data": data, "task": "segmentation", "model": "unet", "partition.clients": 2}
    result = fedrun.run(settings | {"rounds": 3, "device": "cpu", "model.width": 8})
    logits, last = result.model()(torch.tensor(x).float()).detach(), result.metrics[-1]
    classes = logits.argmax(1).flatten()
    for tag, score in {"dice": metrics.f1_score, "iou": metrics.jaccard_score}.items():
        expected = score(y.ravel(), classes, labels=[1, 2], average="macro")
        assert last[f"test/{tag}"] == pytest.approx(expected)
    assert last["test/loss"] == pytest.approx(F.cross_entropy(logits, torch.tensor(y)).item())
    assert last["test/dice"] > result.metrics[0]["test/dice"] + 0.2

    np.save("x.npy", x)
    assert cli(f"predict {result.folder} x.npy --output masks.npz") == 0
    assert np.load("masks.npz")["prediction"].ravel().tolist() == classes.tolist()


def test_binary_masks_of_a_dataset_may_be_floats_with_a_channel_and_have_one_logit():
    arrays = toys.mask_arrays()
    x, y = torch.tensor(arrays["x_train"]), torch.tensor(arrays["y_train"] > 0)
    settings = FEW | {"task": "segmentation", "model": nn.Conv2d(1, 1, 1), "rounds": 2}
    result = fedrun.run(settings | {"data": toys.Plain(x, y[:, None].float()), "name": "a"})
    as_arrays = fedrun.run(settings | {"data": {"x_train": x.numpy(), "y_train": y.numpy()}})
    assert_same_run(result.folder, as_arrays.folder, 1e-12)
    with pytest.raises(fedrun.UsageError, match=r"item 0 of train holds 255"):
        fedrun.run(settings | {"data": toys.Plain(x, 255 * y)})


@pytest.mark.parametrize("form", [dict, toys.as_dataset])
def test_void_pixels_are_neither_trained_on_nor_scored(form):
    x, y = toys.mask_arrays().values()
    y[:, 0] = 255
    settings = FEW | {"task": "segmentation", "model": nn.Conv2d(1, 3, 1), "rounds": 2}
    void = fedrun.run(settings | {"data": form({"x_train": x, "y_train": y}), "name": "a"})
    cut = fedrun.run(settings | {"data": form({"x_train": x[:, :, 1:], "y_train": y[:, 1:]})})
    assert_same_run(void.folder, cut.folder, 1e-12)


def scans(save_mask=lambda mask: Image.fromarray(255 * mask)):
    masks = (toys.mask_arrays()["y_train"] > 0).astype(np.uint8)
    for row, mask in enumerate(masks):
        folder = Path(f"scans/patient{row // 4}")
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(200 * mask).save(folder / f"{row % 4}.png")
        save_mask(mask).save(folder / f"{row % 4}_mask.tif")
    return masks, "data=images data.path=scans data.mask={stem}_mask.tif"


@pytest.mark.parametrize(
    "save_mask",
    [
        lambda mask: Image.fromarray(255 * mask),
        lambda mask: Image.fromarray(mask > 0),
        lambda mask: Image.fromarray(mask.astype(np.uint16)),
        lambda mask: Image.fromarray(mask[..., None] * np.array([128, 0, 0], np.uint8)),
    ],
)
def test_masks_are_read_in_any_mode_and_a_folder_stays_on_one_side(save_mask):
    masks, line = scans(save_mask)
    data = data_of(line)
    train, test = data.train, data.held_out["test"]
    assert (train.y == masks[data.source_rows["train"]]).all() and data.task == "segmentation"
    assert len(test) == 8 and not set(train.client) & set(test.client)


def test_mistakes_with_masks_are_named(capsys):
    _, line = scans()
    assert "model=unet" in refused(line, capsys)
    assert "No training image" in refused(line.replace(".tif", ".png"), capsys)
    assert "data.mask" in refused("data=images data.path=scans task=segmentation", capsys)
    Image.new("L", (3, 3)).save("scans/patient0/0_mask.tif")
    assert "0_mask.tif" in refused(f"{line} model=unet", capsys)


@pytest.mark.parametrize("seed", range(20))
def test_the_c_index_equals_that_of_lifelines_with_ties_of_every_kind(seed):
    rng = np.random.default_rng(seed)
    risk, time, event = rng.integers(6, size=40), rng.integers(8, size=40), rng.integers(2, size=40)
    assert concordance(risk, time, event) == pytest.approx(concordance_index(time, -risk, event))


def test_the_cox_loss_handles_ties_as_breslow_does():
    targets = torch.tensor([[1.0, 1], [1, 1], [1, 0], [2, 1], [0.5, 0]])
    losses = Survival().loss(torch.tensor([1.0, 2, 3, 4, 5]).log()[:, None], targets)
    assert losses.exp().tolist() == pytest.approx([10, 5, 1, 1, 1])


def survival_table(events=("0", "1")):
    arrays = toys.survival_arrays()
    x, (time, event) = arrays["x_train"], arrays["y_train"].T
    time = time + np.arange(len(time)) / 1000  # lifelines handles ties in another way.
    rows = [[*x[n], time[n], events[int(event[n])]] for n in range(len(x))]
    Path("t.csv").write_text("\n".join(",".join(map(str, row)) for row in [[*"abcTE"], *rows]))
    return "data=table data.path=t.csv data.label=T data.event=E"


def test_a_pooled_cox_model_reaches_the_fit_of_lifelines(capsys):
    import pandas as pd

    pooled = "algo=centralized client.batch_size=full client.lr=1 client.epochs=100 rounds=2"
    assert cli(f"{survival_table()} {pooled} precision=fp64 data.test_fraction=0 name=r") == 0
    table = pd.read_csv("t.csv")
    expected = CoxPHFitter().fit(table, "T", "E").predict_log_partial_hazard(table)
    risks = np.array([float(row["risk"]) for row in predicted("outputs/r t.csv", capsys)])
    assert risks - risks.mean() == pytest.approx(expected.to_numpy(), abs=1e-4)


def test_survival_learns_at_its_defaults_from_a_table_arrays_or_a_dataset():
    assert cli(f"{survival_table(('no', 'Yes'))} rounds=3 name=table") == 0
    assert metrics_of("outputs/table")[-1]["test/c_index"] > 0.7
    arrays, settings = toys.survival_arrays(), FEW | {"task": "survival", "rounds": 2}
    items = [{"x": x, "days": t, "died": e} for x, (t, e) in zip(*arrays.values(), strict=True)]
    named = {"train": items, "label": "days", "event": "died"}
    a, b = (
        fedrun.run(settings | {"data": arrays, "name": "a"}),
        fedrun.run(settings | {"data": named}),
    )
    assert_same_run(a.folder, b.folder, 1e-10)


def test_events_that_could_be_misread_are_refused(capsys):
    assert "data.event needs 1" in refused(survival_table(("1", "2")), capsys)
    assert "data.event" in refused("data=table data.path=t.csv data.label=T task=survival", capsys)


TEMPLATE = (
    "{% for m in messages %}{{ 'is' if m.role == 'assistant' else 'that' }} {{ m.content }} <end> "
    "{% endfor %}{% if add_generation_prompt %}is {% endif %}"
)
TURNS = [("to be", "or not"), ("not to", "be"), ("or", "to be or"), ("be be", "not")]
CHAT = "model=pretrained data.test_fraction=0 partition.clients=1 eval.train=true name=r"


def chat_model():
    tiny_models.tiny(folder := "llama")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return folder


def conversations():
    rows = []
    for prompt, response in TURNS:
        messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]
        first, _, second = prompt.partition(" ")
        rows.append({"a": first, "b": second, "answer": response, "messages": messages})
    Path("chat.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return "data=text data.path=chat.jsonl"


@pytest.mark.parametrize(
    "columns", ["data.prompt=[a,b] data.response=answer", "data.messages=messages"]
)
def test_the_loss_is_on_the_responses_and_predict_generates_them(columns, capsys):
    folder = chat_model()
    training = "model.tune=full client.lr=0.02 client.epochs=40 rounds=1 data.max_length=16"
    assert cli(f"{conversations()} {columns} {CHAT} model.source={folder} {training}") == 0
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    total = count = 0
    for prompt, response in TURNS:
        before, after = f"that {prompt} <end> is".split(), f"{response} <end>".split()
        ids = torch.tensor([[tiny_models.WORDS.index(word) for word in before + after]])
        labels = ids.masked_fill(torch.arange(ids.shape[1]) < len(before), -100)
        total += model(input_ids=ids, labels=labels).loss.item() * len(after)
        count += len(after)
    assert metrics_of("outputs/r")[0]["train/global_loss"] == pytest.approx(total / count, rel=1e-5)
    rows = predicted("outputs/r chat.jsonl", capsys)
    assert [row["prediction"] for row in rows] == [response for _, response in TURNS]


def test_conversations_get_a_chat_model_and_lora_by_default(monkeypatch):
    monkeypatch.setattr("fedrun.support.hub.DEFAULTS", {"chat": chat_model()})
    assert cli(f"{conversations()} data.messages=messages {CHAT} rounds=2 data.max_length=16") == 0
    losses = [row["train/global_loss"] for row in metrics_of("outputs/r")]
    assert losses[-1] < losses[0] and Path("outputs/r/adapter/adapter_config.json").exists()


def test_every_response_of_a_conversation_is_a_target_and_nothing_else():
    roles = ["system", "User", "Assistant", "user", " assistant"]
    messages = [
        {"role": r, "content": c}
        for r, c in zip(roles, ["or", "to", "be", "to", "not"], strict=True)
    ]
    Path("c.jsonl").write_text(json.dumps({"m": messages}) + "\n" + json.dumps({"m": messages[:2]}))
    data = data_of(
        f"data=text data.path=c.jsonl data.messages=m {CHAT} model.source={chat_model()}"
    )
    [targets] = data.train.y
    assert [tiny_models.WORDS[n] for n in targets[targets >= 0]] == ["be", "<end>", "not", "<end>"]


@pytest.mark.parametrize(
    ("more", "advice"),
    [
        ("data.text=a data.label=answer data.task=next_token", "data.response=answer"),
        ("data.text=messages data.task=next_token", "data.messages=messages"),
        ("data.prompt=a data.response=answer", "model=pretrained"),
        ("data.prompt=a", "both data.prompt and data.response"),
        ("data.messages=answer", "row 1, column 'answer'"),
    ],
)
def test_instruction_data_is_never_read_as_plain_text(more, advice, capsys):
    assert advice in refused(f"{conversations()} {more}", capsys)


def test_an_unknown_role_is_refused(capsys):
    row = json.dumps({"m": [{"role": "gpt", "content": "to be"}]})
    Path("c.jsonl").write_text(f"{row}\n{row}")
    assert "the role 'gpt'" in refused("data=text data.path=c.jsonl data.messages=m", capsys)


class LanguageModel(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Embedding(20, 4), nn.Linear(4, 20))


def test_a_language_model_may_know_more_tokens_than_the_data_shows(capsys):
    ids = np.random.default_rng(0).integers(1, 7, size=(30, 6))
    settings = FEW | {"task": "next_token", "model": LanguageModel(), "rounds": 2}
    arrays = fedrun.run(settings | {"data": {"x_train": ids, "x_test": ids}, "name": "a"})
    dataset = {"train": list(torch.tensor(ids)), "test": list(torch.tensor(ids))}
    streamed = fedrun.run(settings | {"data": dataset}).metrics[-1]
    logits = arrays.model()(torch.tensor(ids[:, :-1]))
    expected = F.cross_entropy(logits.mT, torch.tensor(ids[:, 1:])).item()
    assert arrays.metrics[-1]["test/loss"] == pytest.approx(expected)
    assert streamed["test/loss"] == pytest.approx(expected)
    assert streamed["train/loss"] == pytest.approx(arrays.metrics[-1]["train/loss"])
    np.save("new.npy", np.array([[19, 18]]))
    assert len(predicted("outputs/a new.npy", capsys)) == 1
    with pytest.raises(fedrun.UsageError, match="only learn to copy"):
        fedrun.run(settings | {"data": toys.Plain(ids, ids)})
