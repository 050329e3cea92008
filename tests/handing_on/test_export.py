"""Exported models, run by ONNX Runtime on raw inputs, against `fedrun predict`."""

import csv
import io
import json
import math
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import torch
from PIL import Image
from support import (
    arrays,
    assert_close,
    cli,
    model_of,
    png,
    refused,
    slow,
    small_cifar,
    speeches,
    uneven,
    write_table,
)
from torch import nn

import fedrun


def exported(inputs, more=""):
    assert cli(f"export outputs/r model --format onnx {more}") == 0
    session = onnxruntime.InferenceSession("model/model.onnx")
    fed = {value.name: inputs[value.name] for value in session.get_inputs()}
    single = session.run(None, {name: values[:1] for name, values in fed.items()})[0]
    outputs = session.run(None, fed)[0]
    np.testing.assert_allclose(single, outputs[:1], 1e-4, 1e-5)
    return outputs, session


def predicted(file, capsys, more="", prefix="p_"):
    capsys.readouterr()
    assert cli(f"predict outputs/r {file} {more}") == 0
    rows = csv.DictReader(io.StringIO(capsys.readouterr().out))
    return np.array([[float(row[k] or "nan") for k in row if k.startswith(prefix)] for row in rows])


def table(label):
    """Return a run's settings, and the columns of new.csv as ONNX takes them."""
    rng, count = np.random.default_rng(0), 60
    days = rng.integers(19000, 20000, count)
    columns = {
        "probabilities": np.where(rng.random(count) < 0.2, math.nan, rng.normal(50, 9, count)),
        "input_0": rng.choice(["red", "blue", ""], count),
        "day ü": [(date(1970, 1, 1) + timedelta(int(day))).isoformat() for day in days],
        "site": rng.choice(["north", "south"], count),
    }
    line = write_table("a.csv", **columns, label=label(rng, count))
    columns["input_0"] = np.array(["RED", "pink", "?", "unk", *columns["input_0"][4:]])
    columns["probabilities"][5] = -999
    columns["site"] = np.array(["east", *columns["site"][1:]])
    write_table("new.csv", **columns)
    columns["day ü"] = days.astype(float)
    missing = "data.missing=fill data.missing_values=[-999,unk]"
    return f"{line} data.client=SITE {missing} rounds=2 name=r", columns


def three_classes(rng, count):
    return rng.choice(["a", "b", "c"], count)


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ("data.scale=client model=mlp", ""),
        slow("", ""),
        slow("data.scale=periodic precision=fp64", ""),
        slow("data.scale=log data.sparse=true", ""),
        slow("data.scale=client algo=fedper model=mlp", "--client south"),
        slow("data.val_fraction=0.2", "--best"),
    ],
)
def test_a_table_is_prepared_inside(settings, options, capsys):
    line, columns = table(three_classes)
    assert cli(f"{line} {settings}") == 0
    outputs, session = exported(columns, options)
    np.testing.assert_allclose(outputs, predicted("new.csv", capsys, options), atol=1e-5)
    assert json.loads(session.get_modelmeta().custom_metadata_map["labels"]) == ["a", "b", "c"]
    assert str(Path(fedrun.__file__).parent).encode() not in Path("model/model.onnx").read_bytes()


@pytest.mark.slow
def test_a_forecast_takes_windows_and_answers_in_the_targets_unit(capsys):
    y, x = 500 + np.random.default_rng(0).normal(0, 50, (2, 40))
    line = write_table("a.csv", t=range(40), x=x, label=y)
    assert (
        cli(f"{line} data.time=t data.window=3 partition.clients=2 model=mlp rounds=2 name=r") == 0
    )
    windows = np.arange(38)[:, None] + np.arange(3)
    outputs, _ = exported({"x": x[windows], "label": y[windows]})
    np.testing.assert_allclose(outputs, predicted("a.csv", capsys, prefix="prediction")[2:], 1e-5)


def pictures(folder, shape, count=8):
    rng = np.random.default_rng(0)
    paths = [Path(folder, "ab"[number % 2], f"{number}.png") for number in range(count)]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(png(rng.integers(256, size=shape, dtype=np.uint8)))
    return {"pixels": np.stack([np.atleast_3d(Image.open(path)) for path in sorted(paths)])}


@pytest.mark.parametrize(
    ("settings", "shape"),
    [
        slow("data.image_size=18 model=cnn", (41, 30, 3)),
        ("data.image_size=16 model=lr", (9, 14)),
        slow("model=resnet18", (24, 24, 3)),
        slow("CIFAR model=resnet56 model.depth=8", (32, 32, 3)),
    ],
)
def test_images_are_resized_and_standardised_inside(settings, shape, capsys):
    pixels = pictures("images", shape)
    data = small_cifar() if "CIFAR" in settings else "data=images data.path=images"
    line = f"{data} {settings.replace('CIFAR', '')} partition.clients=2 client.epochs=1"
    assert cli(f"{line} rounds=1 name=r") == 0
    outputs, _ = exported(pixels)
    np.testing.assert_allclose(outputs, predicted("images", capsys), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("settings", ["", "data.unit_norm=true"])
def test_arrays_are_scaled_inside(settings, capsys):
    x = np.random.default_rng(0).normal(300, 50, (20, 4)).astype(np.float32)
    tags = (x > 300).astype(int)
    assert cli(f"{arrays(x, tags, np.arange(20) % 2)} {settings} rounds=2 name=r") == 0
    np.save("new.npy", x)
    np.testing.assert_allclose(exported({"x": x})[0], predicted("new.npy", capsys), atol=1e-5)


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.linear = nn.Embedding(9, 2), nn.Linear(3, 1)

    def forward(self, ids, age):
        return self.linear(torch.cat([self.words(ids).mean(1), age], 1)).squeeze(1)


@pytest.mark.slow
def test_a_model_that_was_an_object_is_exported_from_python():
    ids, age = torch.randint(9, (12, 4)), torch.randn(12, 1)
    items = [{"ids": ids[n], "age": age[n], "label": n % 2} for n in range(12)]
    result = fedrun.run(
        {"data": {"train": items}, "model": TwoInputs(), "partition.clients": 2, "rounds": 1}
    )
    fedrun.export(result, "model", format="onnx")
    session = onnxruntime.InferenceSession("model/model.onnx")
    [found] = session.run(None, {"ids": ids.numpy(), "age": age.numpy()})
    np.testing.assert_allclose(found[:, 1], result.model()(ids, age).sigmoid().detach(), 1e-5)


@pytest.mark.slow
def test_what_onnx_cannot_hold_is_refused_and_leaves_no_folder(capsys):
    Path("odd.py").write_text(
        "import torch\n"
        "class Branching(torch.nn.Linear):\n"
        "    def __init__(self): super().__init__(6, 3)\n"
        "    def forward(self, x): return super().forward(x if x.sum() > 0 else -x)\n"
        "from fedrun.tasks import Multiclass\n"
        "class Own(Multiclass):\n"
        "    def predict(self, model, inputs, data): return {'x': 2 * model(inputs)}\n"
    )
    lines = {
        f"{uneven()} model=custom model._target_=odd.Branching": "cannot convert",
        f"{uneven()} task=custom task._target_=odd.Own": "exported_outputs",
        f"data=text data.path={speeches()} data.client=role": "texts",
        f"{table(three_classes)[0]} data.protect=true data.split_by=row": "hashes",
    }
    for number, (line, cause) in enumerate(lines.items()):
        assert cli(f"{line} rounds=0 name={number}") == 0
        assert cause in refused(f"export outputs/{number} model --format onnx", capsys)
        assert not Path("model").exists()


def test_safetensors_hold_the_weights_and_start_another_run(capsys):
    line = f"{uneven()} model=mlp model.width=4"
    assert cli(f"{line} algo=ditto rounds=2 name=r") == 0
    assert cli("export outputs/r global --format safetensors") == 0
    assert cli(f"{line} model.weights=global/model.safetensors rounds=0 name=again") == 0
    assert_close(model_of("outputs/again"), model_of("outputs/r"))
    stored = Path("outputs/r/preparation.json").read_text()
    assert json.loads(Path("global/preparation.json").read_text()) == json.loads(stored)
    assert cli("export outputs/r own --format safetensors --client 1") == 0
    expected = dict(fedrun.load("outputs/r").model(1).state_dict())
    assert_close(safetensors.torch.load_file("own/model.safetensors"), expected)
    assert "not an empty folder" in refused("export outputs/r own --format safetensors", capsys)
    assert "--format onnx" in refused("export outputs/r other", capsys)
