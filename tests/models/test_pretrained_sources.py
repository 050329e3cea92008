"""What a pretrained source brings besides weights: revisions, image processors and tokenizers."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers
from huggingface_hub import constants
from PIL import Image
from support import (
    arrays,
    assert_close,
    assert_same_run,
    cli,
    data_of,
    metrics_of,
    refused,
    simulate,
)
from tiny_models import (
    SIZES,
    classified,
    continued,
    declare_pooling,
    save_tokenizer,
    tiny,
    without_stored_choices,
)
from tokenizers import processors

from fedrun.data.prepare.tokenizers import PretrainedTokenizer
from fedrun.support import hub


class Hub(BaseHTTPRequestHandler):
    """Serves `server.commits`, each a dict of files. The last is the main branch."""

    def do_GET(self):
        commits, parts = self.server.commits, self.path.partition("?")[0].split("/")[1:]
        if "gated" in parts and "resolve" in parts:
            return self.reply(b"", 403, {"X-Error-Code": "GatedRepo"})
        if "resolve" in parts:
            content = commits[parts[3]]["/".join(parts[4:])]
            headers = {"X-Repo-Commit": parts[3], "ETag": hashlib.sha1(content).hexdigest()}
            return self.reply(content, 200, headers)
        commit = parts[5] if parts[5:] and parts[5] != "main" else list(commits)[-1]
        if commit not in commits:
            return self.reply(b"", 404, {"X-Error-Code": "RevisionNotFound"})
        files = [
            {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for path, data in commits[commit].items()
        ]
        siblings = [{"rfilename": path} for path in commits[commit]]
        about = {"id": "/".join(parts[2:4]), "sha": commit, "siblings": siblings}
        self.reply(json.dumps(files if "tree" in parts else about).encode(), 200, {})

    do_HEAD = do_GET

    def reply(self, content, status, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def publish(monkeypatch):
    """A function that makes a folder the newest commit of every model on a mock hub."""

    def publish(folder):
        paths = [path for path in Path(folder).rglob("*") if path.is_file()]
        commit = str(len(server.commits) + 1) * 40
        server.commits[commit] = {str(p.relative_to(folder)): p.read_bytes() for p in paths}
        hub._snapshot.cache_clear()  # as in a new process
        return commit

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.commits, address = {}, f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(Path("hub").resolve()))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield publish
        server.shutdown()
    hub._snapshot.cache_clear()


@pytest.mark.parametrize("is_recorded", [True, False])
def test_a_run_keeps_its_revision_when_the_hub_moves_on(is_recorded, publish, capsys, monkeypatch):
    line = f"{classified()} {tiny('bert')} model.source=lab/bert eval.every=1"
    line += "" if is_recorded else " model.pooling=classifier"
    declare_pooling("bert", pooling_mode="max")
    first = publish("bert")
    assert cli(f"{line} rounds=2 name=whole") == cli(f"{line} rounds=1 name=run") == 0
    capsys.readouterr()
    assert cli("predict outputs/run speeches.csv") == 0
    predicted = capsys.readouterr().out

    tiny("bert", seed=1)
    save_tokenizer("bert", ["<pad>", "<unk>", "<end>", "is", "that", "not", "or", "be", "to"])
    declare_pooling("bert", pooling_mode="cls")
    publish("bert")
    if is_recorded:  # as on another machine
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(Path("empty").resolve()))
    else:
        without_stored_choices("outputs/run")
    capsys.readouterr()
    assert cli("predict outputs/run speeches.csv") == 0
    assert capsys.readouterr().out == predicted
    assert cli("export outputs/run out") == cli("resume outputs/run rounds=2") == 0
    assert transformers.AutoTokenizer.from_pretrained("out")("to").input_ids == [3]
    assert_same_run("outputs/run", "outputs/whole")

    loss = metrics_of("outputs/whole")[-1]["test/loss"]
    assert simulate(f"{line} rounds=2").metrics[-1]["test/loss"] != loss
    pinned = simulate(f"{line} rounds=2 model.source=lab/bert@{first}")
    assert pinned.metrics[-1]["test/loss"] == loss


def test_a_gated_model_and_a_missing_revision_are_named(publish, capsys):
    line = f"{classified()} {tiny('bert')}"
    publish("bert")
    assert "gated model" in refused(f"{line} model.source=lab/gated", capsys)
    assert "no revision v2" in refused(f"{line} model.source=lab/bert@v2", capsys)


def images(model, shape=(61, 90), channels=3):
    """Settings that train on smooth random images, and one of them."""
    coarse = np.random.default_rng(0).integers(256, size=(6, 9, 9, 3), dtype=np.uint8)
    x = np.stack([Image.fromarray(image).resize(shape[::-1]) for image in coarse])[..., :channels]
    line = arrays(x, np.arange(6) % 2, np.arange(6) // 3, x_test=x, y_test=np.arange(6) % 2)
    return f"{line} model=pretrained model.source={model}", x


def square(side):
    return {"height": side, "width": side}


# The settings are those of well-known checkpoints, with smaller sizes.
PROCESSORS = {
    "CLIP": {"size": {"shortest_edge": 32}, "crop_size": square(32)},
    "DeiT": {"size": square(36), "crop_size": square(32)},
    "EfficientNet": {"size": square(32), "resample": 0, "rescale_offset": True},
    "Bit": {"size": {"shortest_edge": 32}, "crop_size": square(32), "resample": 2},
    "MobileViT": {"size": {"shortest_edge": 36}, "crop_size": square(32), "resample": 2},
    "ViT": {"size": square(32)},
    "ConvNext": {"size": {"shortest_edge": 35}, "crop_pct": 0.875},
    "Siglip": {"size": square(32)},
}


def with_processor(kind):
    Path("model").mkdir(exist_ok=True)
    Path("model/model.safetensors").touch()
    transformers.ViTConfig().save_pretrained("model")
    processor = getattr(transformers, f"{kind}ImageProcessor")(**PROCESSORS[kind])
    processor.save_pretrained("model")
    return processor


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("kind", PROCESSORS)
def test_images_are_prepared_as_transformers_does(kind, channels):
    processor, (line, x) = with_processor(kind), images("model", channels=channels)
    wanted = processor(Image.fromarray(x[0].squeeze()).convert("RGB"), return_tensors="pt")
    ours = data_of(line).images
    assert_close(ours(torch.tensor(x[:1]), torch.float32), wanted.pixel_values, 0.03)  # bytes
    assert (ours.processor is None) == (kind in ("ViT", "ConvNext", "Siglip"))  # These are batched.
    assert data_of(f"{line} data.image_size=16").input_shape == (3, 16, 16)


@pytest.mark.parametrize("shape", [(200, 300), (32, 32)])
@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
def test_images_are_prepared_as_timm_does(shape, crop_mode):
    tiny("resnet")
    config = json.loads(Path("resnet/config.json").read_text())
    config["pretrained_cfg"]["crop_mode"] = crop_mode
    Path("resnet/config.json").write_text(json.dumps(config))
    line, x = images("resnet", shape)
    ours = data_of(line).images
    transform = timm.data.create_transform(
        **timm.data.resolve_data_config(config["pretrained_cfg"])
    )
    found = ours(torch.tensor(x[:1]), torch.float32)[0]
    assert_close(found, transform(Image.fromarray(x[0])), 0.03)  # Pillow rounds to bytes.
    assert crop_mode != "center" or ours.processor is None


def test_a_distilled_deit_trains_exports_and_predicts_through_its_processor(capsys):
    with_processor("DeiT")
    config = transformers.DeiTConfig(intermediate_size=8, image_size=32, patch_size=8, **SIZES)
    transformers.DeiTForImageClassificationWithTeacher(config).save_pretrained("model")
    line, x = images("model")
    assert cli(f"{line} rounds=2 name=run") == cli("export outputs/run out") == 0
    np.save("new.npy", x[:1])
    capsys.readouterr()
    assert cli("predict outputs/run new.npy") == 0
    chances = map(float, capsys.readouterr().out.splitlines()[1].split(",")[1:])
    classify = transformers.pipeline("image-classification", "out", device="cpu")
    assert classify(Image.fromarray(x[0]))[0]["score"] == pytest.approx(max(chances), abs=1e-5)

    assert cli(f"{line} model.processor=false rounds=2 name=whole") == 0
    assert cli(f"{line} model.processor=false rounds=1 name=old") == 0
    without_stored_choices("outputs/old")
    assert cli("resume outputs/old rounds=2") == 0
    assert_same_run("outputs/old", "outputs/whole")
    assert metrics_of("outputs/old") != metrics_of("outputs/run")


def test_a_chat_models_plain_text_is_framed_as_a_document():
    line = f"{continued()} {tiny('gpt')}"
    words = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "to", "be", "or", "not", "that", "is"]
    special = {"unk_token": words[0], "bos_token": words[1], "eos_token": words[2]}
    save_tokenizer("gpt", words, **special)
    rows = data_of(line).train
    assert set(rows.x[:, 0]) == {0} and not np.isin(rows.y, [1, 2]).any()
    # A run that stored no choice keeps the chat markers.
    assert PretrainedTokenizer("gpt").encode_with_ends(["to be"]) == [[1, 3, 4, 2]]

    adds_start = processors.TemplateProcessing(f"{words[1]} $A", special_tokens=[(words[1], 1)])
    save_tokenizer("gpt", words, adds_start, **special)
    assert PretrainedTokenizer("gpt", chat_markers=False).encode_with_ends(["to be"]) == [
        [1, 3, 4, 0]
    ]


def test_a_language_model_with_a_nested_configuration_learns():
    run = simulate(f"{continued()} {tiny('gemma')} rounds=1 client.lr=0.02")
    assert run.metrics[-1]["test/loss"] < run.metrics[0]["test/loss"]
