"""A preparation that is restored from its JSON turns raw rows into those that training scored."""

import csv
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import sparse
from sklearn.datasets import dump_svmlight_file
from support import settings_of

from fedrun.data.load import read_source
from fedrun.data.new_rows import read_new_rows
from fedrun.data.prepare.preparation import Preparation
from fedrun.data.prepare.scaling import FeatureScaling
from fedrun.engine.setup.experiment import Experiment

ROWS = 90
TABLE = "data=table data.path=all.csv data.features=[dose,ward] data.missing=fill"
TEXT = "data=text data.path=all.csv data.text=note"
NEXT_TOKEN = f"{TEXT} data.task=next_token data.max_length=4 model=lstm model.width=4"
BY_SITE = "data.client=site data.split_by=row"
PRIVATE = f"{BY_SITE} data.protect=true"
CASES = [
    (TABLE, "TableScaling"),
    (f"{TABLE} data.scale=log", "TableScaling"),
    (f"{TABLE} {BY_SITE} data.scale=client", "TableScaling"),
    (f"{TABLE} {PRIVATE} data.scale=client", "TableScaling"),
    (f"{TABLE} {PRIVATE} data.scale=periodic", "TableScaling"),
    (f"{TABLE} {PRIVATE} data.public_fraction=0.3", "TableScaling"),
    (f"{TABLE} data.label=cost", "TableScaling TargetScaling"),
    (f"{TABLE} data.unit_norm=true data.binary=true", "TableScaling UnitNorm BinaryTargets"),
    (f"{TEXT} data.max_words=5", "BagOfWords"),
    (f"{TEXT} {PRIVATE} data.public_fraction=0.3", "BagOfWords"),
    (f"{TEXT} {PRIVATE} data.max_words=5", "HashedWords"),
    (f"{TEXT} model=lstm model.width=4 data.max_length=3", "TokenIds"),
    (f"{TEXT} {PRIVATE} model=lstm model.width=4 data.max_words=5", "TokenIds"),
    (NEXT_TOKEN, "TokenIds"),
    ("data=arrays data.path=all.npz", "FeatureScaling"),
    ("data=arrays data.path=all.npz data.scale=log", "FeatureScaling"),
    ("data=arrays data.path=images.npz data.unit_norm=true", "UnitNorm"),
    ("data=libsvm data.path=all.svm", "FeatureScaling"),
]


def write_files(prefix, chosen):
    """Write the chosen rows of one seeded data set in each format."""
    rng = np.random.default_rng(0)
    words = ["good", "Bad", "Köln", "ok", "very", "not", "so", "far"]
    table = [
        {
            "site": "abc"[n % 3],
            "dose": "" if n % 9 == 0 else round(rng.normal(n % 3 * 50, 9), 2),
            "ward": rng.choice(["x", "y", "z"]),
            "note": " ".join(rng.choice(words, 2 + n % 5)),
            "cost": round(rng.normal(900, 300), 2),
            "label": ["ill", "well"][n % 2],
        }
        for n in range(ROWS)
    ]
    with Path(f"{prefix}.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(table[0]))
        writer.writeheader()
        writer.writerows(table[n] for n in chosen)
    y = np.arange(ROWS)[chosen] % 2
    x = rng.normal(40, 90, (ROWS, 5)).astype(np.float32)[chosen]
    images = rng.integers(256, size=(ROWS, 6, 6, 3), dtype=np.uint8)[chosen]
    if prefix == "all":
        np.savez("all.npz", x_train=x, y_train=y)
        np.savez("images.npz", x_train=images, y_train=y)
    else:
        np.savez(f"{prefix}.npz", x=x)
        np.savez(f"{prefix}_images.npz", x=images)
    dump_svmlight_file(np.where(x > 100, x, 0), y, f"{prefix}.svm", zero_based=False)


def dense(matrix):
    return matrix.toarray() if sparse.issparse(matrix) else matrix


@pytest.mark.parametrize(("line", "steps"), CASES)
def test_restored_steps_give_the_rows_that_training_scored(line, steps):
    write_files("all", np.arange(ROWS))
    experiment = Experiment(settings_of(f"{line} partition.clients=3 client.lr=0.1"))
    data, settings = experiment.data, experiment.settings
    stored = json.dumps(data.preparation.stored())
    restored = Preparation.restore(json.loads(stored))
    assert json.dumps(restored.stored()) == stored
    for preparation in (data.preparation, restored):
        assert [type(step).__name__ for step in preparation.steps] == steps.split()

    held_out, scored = data.source_rows["test"], data.held_out["test"]
    write_files("new", held_out)
    path = Path(settings.data.path.replace("all", "new").replace("images", "new_images"))
    raw = read_new_rows(path, settings.data, {}, restored, None).examples
    labelled = restored.transform(replace(raw, y=read_source(settings).train.y[held_out]))
    np.testing.assert_array_equal(dense(labelled.x), dense(scored.x), strict=True)
    np.testing.assert_array_equal(labelled.y, scored.y, strict=True)

    unlabelled = restored.transform(raw)
    assert unlabelled.y is None and len(unlabelled) == len(held_out)
    if line != NEXT_TOKEN:  # Training cuts a text into several windows, and prediction reads one.
        np.testing.assert_array_equal(dense(unlabelled.x), dense(scored.x))
    if scaling := restored.find(FeatureScaling):
        by_hook = scaling.scale_inputs(None, (torch.tensor(dense(raw.x)),))
        np.testing.assert_allclose(by_hook, dense(scored.x), atol=1e-6)
