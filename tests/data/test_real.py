"""On real files, where FEDRUN_TEST_DATA points at them."""

import io
from functools import partial

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch
import torchvision
from PIL import Image
from sklearn.metrics import f1_score
from support import data_of, model_of, simulate, slow

import fedrun


@pytest.mark.slow
def test_the_saved_resnet18_gives_the_logged_metrics_in_torchvision(real_data):
    short = "algo.burn_in_rounds=1 rounds=2 cohort=2 client.epochs=3 client.lr=0.05 eval.every=2"
    line = f"algo=fedpa data=cifar100 data.path={real_data}/cifar100 workers=1 {short}"
    result = fedrun.run(line.split())
    model = torchvision.models.resnet18(num_classes=100, norm_layer=partial(torch.nn.GroupNorm, 2))
    model.load_state_dict(model_of(result.folder))
    table = pq.read_table(real_data / "cifar100/test-00000-of-00001.parquet").to_pydict()
    images = np.stack([Image.open(io.BytesIO(image["bytes"])) for image in table["img"]])
    x, y = (
        torch.tensor(images[:, 4:28, 4:28]).permute(0, 3, 1, 2).float(),
        torch.tensor(table["fine_label"]),
    )
    x = (x - x.mean((1, 2, 3), keepdim=True)) / x.std((1, 2, 3), keepdim=True, correction=0)
    with torch.no_grad():
        outputs = model.eval()(x)
    logged = result.metrics[-1]
    assert [row["fedpa/sampling"] for row in result.metrics[1:]] == [0, 1]
    assert logged["test/loss"] == pytest.approx(
        torch.nn.functional.cross_entropy(outputs, y).item(), rel=1e-5
    )
    assert logged["test/accuracy"] == pytest.approx(
        (outputs.argmax(1) == y).double().mean().item(), abs=1e-3
    )
    assert logged["test/macro_f1"] == pytest.approx(
        f1_score(y, outputs.argmax(1), average="macro"), abs=1e-3
    )


@pytest.mark.parametrize(
    ("line", "train"),
    [
        ("data=text data.path={}/stackexchange/coffee/Posts.xml rounds=10", 225),
        ("data=text data.path={}/stackexchange/datascience.meta/Posts.xml rounds=10", 257),
        ("data=arrays data.path={}/femnist.npz rounds=10", 41_224),
        ("data=leaf data.path={}/leaf_synthetic/all_data.json rounds=20", 2000),
        (
            "data=text data.path={}/physics_questions.parquet data.text=title data.label=tags "
            "data.client=user_id data.min_client_size=10 data.max_words=5000 data.max_tags=100 "
            "rounds=10",
            50_980,
        ),
    ],
)
@pytest.mark.slow
def test_real_files_train(real_data, line, train):
    run = simulate(f"{line.format(real_data)} eval.every=100")
    assert run.experiment.data.partition.name == "natural"
    assert 0.25 * train < len(run.experiment.data.train) <= train
    assert run.metrics[-1]["test/loss"] < run.metrics[0]["test/loss"]


@pytest.mark.parametrize(
    ("algo", "published"),
    [
        ("fedavg", [0.6915, 0.7198, 0.6427, 0.6943, 0.6765]),
        slow("fedadam", [0.7212, 0.7115, 0.7461, 0.7322, 0.7167]),
        slow("fedyogi", [0.7240, 0.7194, 0.7513, 0.7350, 0.7271]),
    ],
)
@pytest.mark.slow
def test_flambys_starting_weights_give_its_heart_disease_figures(algo, published, real_data):
    line = f"data=heart_disease data.path={real_data}/heart_disease algo={algo}"
    start = "model=custom model._target_=toys.flambys_start +model.start="
    runs = [simulate(f"{line} {start}{seed}") for seed in range(42, 47)]
    data = runs[0].experiment.data
    assert data.sizes.tolist() == [199, 172, 30, 85]
    assert np.bincount(data.held_out["test"].client).tolist() == [104, 89, 16, 45]
    scores = [run.metrics[-1]["test/client_mean_accuracy"] for run in runs]
    assert scores == pytest.approx(published, abs=0.016)  # One row of the smallest hospital
    assert np.mean(scores) == pytest.approx(np.mean(published), abs=0.004)


def test_office_caltech_has_domains_as_clients(real_data):
    line = f"data=images data.path={real_data}/office_caltech10 data.image_size=8"
    data = data_of(f"{line} data.layout=client/class data.test_clients=dslr")
    assert data.client_names == ["amazon", "caltech10", "webcam"]
    assert (len(data.labels), len(data.held_out["unseen"])) == (10, 157)


def test_the_mri_slices_of_a_patient_stay_on_one_side(real_data):
    line = f"data=images data.path={real_data}/lgg_mri data.mask='{{stem}}_mask.tif'"
    data = data_of(f"{line} data.image_size=16 data.client_pattern='TCGA_(..)_'")
    slices = sorted(path for path in real_data.glob("lgg_mri/*/*") if "mask" not in path.name)
    train, test = ({slices[n].parent for n in rows} for rows in data.source_rows.values())
    assert (len(train), len(test), len(train | test)) == (88, 22, 110)


@pytest.mark.slow
def test_repeating_the_last_hours_pollution_scores_as_pandas_finds(real_data):
    line = f"data=table data.path={real_data}/beijing_air data.label=PM2.5 data.features=TEMP"
    data = data_of(f"{line} data.time=[year,month,day,hour] data.window=1 data.missing=fill")
    steps = [pd.read_csv(path)["PM2.5"].diff().dropna() for path in real_data.glob("beijing_air/*")]
    last = pd.concat([rows.tail(round(len(rows) / 5)) for rows in steps])
    assert data.last_value_errors["test/rmse"] == pytest.approx(np.sqrt((last**2).mean()))
