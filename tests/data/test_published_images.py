"""Images and arrays in the layouts that they are published in."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import cli, data_of, refused

IMAGES = "data=images data.path=pics data.test_fraction=0 partition.clients=1"
GREY = np.random.default_rng(0).integers(256, size=(4, 6, 6), dtype=np.uint8)


def save(pictures, folder="pics", suffix="png"):
    for n, pixels in enumerate(pictures):
        path = Path(folder, "ab"[n // 2], f"{n}.{suffix}")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)


@pytest.mark.parametrize(("bits", "suffix"), [(8, "png"), (12, "png"), (16, "png"), (16, "pgm")])
def test_deep_images_keep_their_picture(bits, suffix):
    save(GREY.astype(np.uint16) << (bits - 8), suffix=suffix)
    np.testing.assert_array_equal(data_of(IMAGES).train.x[..., 0], GREY)


@pytest.mark.parametrize(("ink", "expected"), [(0, 255 - GREY), (255, GREY)])
def test_ink_on_a_transparent_ground_shows(ink, expected):
    save(np.stack([np.full_like(GREY, ink), GREY], -1))
    np.testing.assert_array_equal(data_of(IMAGES).train.x[..., 0], expected)


@pytest.mark.parametrize(
    "names", [("seg_train/seg_train", "seg_test/seg_test"), ("set/Training_set", "set/TestSet")]
)
def test_splits_under_other_names_do_not_become_classes(names, capsys):
    for name in names:
        save(GREY, f"pics/{name}")
    assert cli(f"{IMAGES} model=lr rounds=0") == 0
    assert "4 train, 4 test; multiclass, 2 classes (a, b)" in capsys.readouterr().out


@pytest.mark.parametrize("spell", ["{}.png".format, str, lambda n: f"{'ab'[n // 2]}/{n}.png"])
def test_a_labels_file_gives_labels_and_clients(spell, capsys):
    save(GREY, "pics/all")
    rows = [f"{spell(n)},{'xy'[n % 2]},s{n // 3}\n" for n in (3, 2, 1, 0)]
    Path("pics/labels.csv").write_text("".join(["name,label,site\n", *rows]))
    line = f"{IMAGES} data.path=pics/labels.csv data.client=site"
    data = data_of(line)
    np.testing.assert_array_equal(data.train.x[..., 0], GREY[::-1])
    assert (data.train.y.tolist(), data.client_names) == ([1, 0, 1, 0], ["s0", "s1"])
    Path("pics/all/b/2.png").unlink()
    assert "row 3, column 'name'" in refused(line, capsys)


def test_medmnists_arrays_give_three_splits():
    sizes = {"train": 4, "val": 2, "test": 3}
    arrays = {f"{split}_images": GREY[:n] for split, n in sizes.items()}
    np.savez(
        "m.npz", **arrays, **{f"{k}_labels": np.arange(n)[:, None] % 2 for k, n in sizes.items()}
    )
    data = data_of("data=arrays data.path=m.npz partition.clients=1")
    assert {"train": len(data.train)} | {k: len(v) for k, v in data.held_out.items()} == sizes


def test_flat_rows_take_a_shape(capsys):
    x = GREY.reshape(4, -1) / 255
    Path("l.json").write_text(json.dumps({"user_data": {"u": {"x": x.tolist(), "y": [0, 1] * 2}}}))
    line = "data=leaf data.path=l.json data.test_fraction=0"
    assert "data.shape" in refused(f"{line} model=cnn", capsys)
    assert "product is 36" in refused(f"{line} data.shape=[1,5,5]", capsys)
    shaped = data_of(f"{line} data.shape=[1,6,6]").train.x
    np.testing.assert_allclose(shaped[:, 0], GREY / 255, rtol=1e-6)


def test_arrays_that_cannot_be_read_name_the_way_that_works(capsys):
    Path("clients").mkdir()
    np.savez("clients/0.npz", data={"x": GREY})
    assert "data=custom" in refused("data=arrays data.path=clients", capsys)
    assert "pickled" in refused("data=arrays data.path=clients/0.npz", capsys)
    assert "use data=arrays" in refused("data=femnist data.path=clients/0.npz", capsys)
