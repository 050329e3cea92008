"""The runs that `compare.py` makes on both sides, and the small files that they read."""

import csv
import io
import json
import os
import struct
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

ALGORITHMS = "fedavg fedavgm fedadagrad fedadam fedyogi fedpa fedprox scaffold fednova centralized"
UNEVEN = "partition.convention=per_class partition.clients=6 cohort=4 data.train_size=200"
TAGGED = "data=custom data._target_=toys.tagged"
CIFAR = "data=cifar10 data.path=cifar partition.clients=3 client.batch_size=4 client.epochs=1"
SPLIT_BY_SITE = "data.label=outcome data.client=site"

PATHS = {
    "linear": f"{UNEVEN} engine.subspace=false",
    "subspace": "partition.clients=100",
    "sparse": TAGGED,
    "batched": f"{UNEVEN} model=mlp model.width=16",
    "alone": f"{UNEVEN} model=mlp model.width=400 engine.batch_clients=1",
    "workers": f"{UNEVEN} model=mlp model.width=16 workers=2",
}
LOCAL_STEPS = {
    "momentum": "client.momentum=0.9 client.weight_decay=0.01 client.lr=0.05",
    "decay": "client.weight_decay=0.01 client.schedule=exponential",
    "clipped": "client.clip_norm=0.5 client.reduction=sum client.steps_per_epoch=3",
    "full": "client.batch_size=full server.weighting=uniform precision=fp64",
}
OTHERS = {
    "cnn": f"{CIFAR} model=cnn",
    "cnn-batched": f"{CIFAR} model=cnn engine.batch_clients=3",
    "resnet18": f"{CIFAR} model=resnet18",
    "resnet18-batched": f"{CIFAR} model=resnet18 model.norm=batch engine.batch_clients=3",
    "resnet18_tff": "model=resnet18_tff data.train_size=8 partition.clients=2 eval.max_examples=9 "
    "client.lr=0.01 client.epochs=1 client.weight_decay=0.01",
    "resnet56": f"{CIFAR} workers=2",
    "ntk": "experiment=ntk_theorem model.width=256",
    "evaluation": "data.val_fraction=0.1 eval.train=true eval.max_examples=50 eval.final=true",
    "shards": "partition=shards",
    "iid": "partition=iid",
    "many-classes": "data=arrays data.path=classes.npz partition.clients=200 partition.alpha=0.1",
    "many-clients": "partition.convention=per_class partition.clients=900 partition.alpha=0.01",
    "own-algorithm": "--config-dir examples/configs algo=clipped algo.tau=0.5",
    "own-noise": "algo=custom algo._target_=toys.Noisy workers=2",
    "own-heir": "algo=custom algo._target_=toys.Doomed",
    "own-model": "model=custom model._target_=nets.Tiny +model.hidden=9",
    "own-odd": "data=arrays data.path=rows.npz model=custom model._target_=toys.Odd algo=fedprox",
    "own-norm": f"{CIFAR} model=custom model._target_=toys.conv_net workers=2",
    "own-data": "data=custom data._target_=loaders.blobs +data.sites=5",
    "arrays": "data=arrays data.path=rows.npz",
    "table": f"data=table data.path=table.csv {SPLIT_BY_SITE} data.features=[a,b,kind]",
    "table-parquet": "data=table data.path=table.parquet data.label=a data.features=[b,kind]",
    "text": f"data=text data.path=table.jsonl {SPLIT_BY_SITE} data.text=note client.lr=0.1",
    "text-xml": "data=text data.path=Posts.xml client.lr=1",
    "lstm": f"data=text data.path=table.jsonl {SPLIT_BY_SITE} data.text=note model=lstm "
    "model.width=8",
    "leaf": "data=leaf data.path=leaf.json",
    "images": "data=images data.path=images partition.clients=2",
    "mnist": "data=mnist data.path=idx partition.clients=4",
    "fashion_mnist": "data=fashion_mnist data.path=idx partition.clients=4",
    "femnist": "data=femnist data.path=tff client.epochs=1",
    "fed_cifar100": "data=fed_cifar100 data.path=tff model=lr",
    "stackoverflow": "data=stackoverflow data.path=tff client.lr=1",
    "synthetic_tags": "data=synthetic_tags data.clients=50 data.max_words=300 data.max_tags=20 "
    "client.lr=1",  # A rate that is too large would amplify rounding past any tolerance.
    "least_squares": "data=least_squares algo=fedpa",
    "branch": f"{PATHS['batched']} algo=fedprox start_from=SIDE/origin",
}
# Each runs on a batched MLP.
PARTS = [
    *(f"algo={name}" for name in ["ditto", "fedbn", "feddyn", "fedper", "fedsam", "local", "moon"]),
    *(f"algo={name} algo.burn_in_rounds=1" for name in ["fedep", "fedsep"]),
    *(f"aggregate={name}" for name in ["geometric_median", "krum", "median", "trimmed_mean"]),
    *(f"attack={name}" for name in ["alie", "ipm", "label_flip", "noise", "sign_flip"]),
    *(f"participation={name}" for name in ["fedbuff", "poisson"]),
    *(f"compress={name}" for name in ["qsgd", "topk"]),
    "privacy=gaussian privacy.noise=0.1",
]
ORIGIN = f"{PATHS['batched']} server.momentum=0.5 rounds=1"
ON_REAL_DATA = {
    "real-cifar100": "algo=fedpa data=cifar100 data.path=DATA/cifar100 cohort=4 "
    "algo.burn_in_rounds=1 workers=auto threads=auto",
    "real-femnist": "data=arrays data.path=DATA/femnist.npz client.lr=0.01",
    "real-leaf": "data=leaf data.path=DATA/leaf_synthetic/all_data.json",
    "real-posts": "data=text data.path=DATA/stackexchange/coffee/Posts.xml",
    "real-physics": "data=text data.path=DATA/physics_questions.parquet data.text=title "
    "data.label=tags data.client=user_id data.min_client_size=10 eval.max_examples=999",
}


def cases() -> dict[str, str]:
    lines = {}
    for path, settings in PATHS.items():
        for algorithm in ALGORITHMS.split():
            lines[f"{algorithm}-{path}"] = f"{settings} algo={algorithm} algo.burn_in_rounds=1"
        for name, step in LOCAL_STEPS.items():
            lines[f"{name}-{path}"] = f"{settings} {step}"
    for part in PARTS:
        name = part.split()[0].replace("=", "-")
        lines[f"part-{name}"] = f"model=mlp model.width=16 partition.clients=20 {part}"
    if folder := os.environ.get("FEDRUN_TEST_DATA"):
        real = str(Path(folder).resolve())
        lines |= {name: line.replace("DATA", real) for name, line in ON_REAL_DATA.items()}
    return lines | OTHERS


def write_files(folder: Path) -> None:
    rng = np.random.default_rng(0)
    x, y, client = rng.normal(size=(60, 6)), np.arange(60) % 3, rng.integers(5, size=60)
    np.savez(folder / "rows.npz", x_train=x, y_train=y, client_train=client)
    np.savez(folder / "classes.npz", x_train=np.arange(9000) % 7, y_train=np.arange(9000) % 300)
    users = {f"u{c}": {"x": x[client == c].tolist(), "y": y[client == c].tolist()} for c in client}
    (folder / "leaf.json").write_text(json.dumps({"user_data": users}))
    _write_tables(folder, rng)
    _write_images(folder, rng)
    _write_tff(folder / "tff", rng)


def _write_tables(folder: Path, rng: np.random.Generator) -> None:
    words = ["red", "green", "blue", "round", "flat"]
    rows = [
        {
            "site": f"site {n % 4}",
            "outcome": ["ill", "well"][n % 3 % 2],
            "a": round(rng.normal(), 3),
            "b": int(rng.integers(9)),
            "kind": words[n % 5],
            "note": " ".join(rng.choice(words, 4)),
        }
        for n in range(80)
    ]
    with (folder / "table.csv").open("w") as file:
        csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in rows)])
    pq.write_table(pa.Table.from_pylist(rows), folder / "table.parquet")
    (folder / "table.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    posts = "".join(
        f'<row PostTypeId="1" Title="{row["note"]}" Body="&lt;p&gt;{row["kind"]}" '
        f'Tags="|{row["kind"]}|{row["outcome"]}|" OwnerUserId="{row["b"]}"/>'
        for row in rows
    )
    (folder / "Posts.xml").write_text(f"<posts>{posts}</posts>")


def _write_images(folder: Path, rng: np.random.Generator) -> None:
    def png(side: int) -> bytes:
        file = io.BytesIO()
        Image.fromarray(rng.integers(256, size=(side, side, 3), dtype=np.uint8)).save(file, "png")
        return file.getvalue()

    for name in ("cifar", "idx", "images/a", "images/b"):
        (folder / name).mkdir(parents=True)
    for number in range(20):
        (folder / f"images/{'ab'[number % 2]}/{number}.png").write_bytes(png(8))
    for split, idx_name, count in [("train", "train", 20), ("test", "t10k", 10)]:
        labels = np.arange(count) % 10
        table = {"img": [{"bytes": png(32)} for _ in labels], "label": labels}
        pq.write_table(pa.table(table), folder / f"cifar/{split}-0.parquet")
        pixels = rng.integers(256, size=(count, 28, 28))
        for name, array in {"images-idx3": pixels, "labels-idx1": labels}.items():
            head = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
            path = folder / f"idx/{idx_name}-{name}-ubyte"
            path.write_bytes(head + array.astype(np.uint8).tobytes())


def _write_tff(folder: Path, rng: np.random.Generator) -> None:
    folder.mkdir()
    (folder / "stackoverflow.word_count").write_text("a 9\nb 5\nc 1\n")
    (folder / "stackoverflow.tag_count").write_text('{"x": 3, "y": 2}')
    for split in ("train", "test"):
        for client in range(3):
            label = rng.integers(62, size=4)
            features = {
                "fed_emnist": {"pixels": rng.random((4, 28, 28)), "label": label},
                "fed_cifar100": {"image": rng.integers(256, size=(4, 32, 32, 3)), "label": label},
                "stackoverflow": {
                    "tokens": [b"a b", b"c", b"a d"],
                    "title": [b"b", b"a", b"c"],
                    "tags": [b"x|y", b"y", b"x"],
                },
            }
            for name, columns in features.items():
                with h5py.File(folder / f"{name}_{split}.h5", "a") as file:
                    for column, values in columns.items():
                        file[f"examples/{client}/{column}"] = values
