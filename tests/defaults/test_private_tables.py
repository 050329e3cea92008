"""With no statistics of the protected rows, an ordinary table must still be learnt."""

import numpy as np
import pytest
from ordinary_data import write_csv
from support import cli, refused, simulate, slow

PRIVATE = "privacy=gaussian privacy.noise=0.01 eval.every=100"


def patients(is_regression, users=40, **more):
    rng = np.random.default_rng(0)
    z = rng.normal(size=(400, 4))
    x = [6e4, 45, 75, 120] + z * [1.5e4, 12, 12, 18]
    y = z @ [0.5, 0.5, -0.5, 0.5] + 0.1 * rng.normal(size=400)
    columns = dict(zip(["income", "age", "weight", "pressure"], x.T, strict=True)) | more
    columns |= {"user": np.arange(400) % users, "label": y if is_regression else 1 * (y > 0)}
    path = write_csv("patients.csv", columns, zip(*columns.values(), strict=True))
    return f"data=table data.path={path} data.client=user {PRIVATE}"


@pytest.mark.parametrize("model", ["lr", slow("mlp")])
@pytest.mark.parametrize("users", [40, slow(400)])
def test_columns_far_from_zero_are_learnt(users, model):
    more = f"model={model} cohort={users // 4}"
    assert simulate(f"{patients(True, users)} {more}").metrics[-1]["test/rmse"] < 0.5
    assert simulate(f"{patients(False, users)} {more}").metrics[-1]["test/accuracy"] > 0.8


def test_each_client_scales_its_own_test_rows():
    run = simulate(f"{patients(False, users=8)} data.scale=client cohort=4")
    assert run.metrics[-1]["test/accuracy"] > 0.85


def test_the_default_rate_is_stable_on_logarithms():
    first, *_, last = simulate(f"{patients(True)} data.scale=log").metrics
    assert last["test/rmse"] < 1.2 * first["test/rmse"]


def test_a_users_model_keeps_its_width_and_so_needs_public_rows(capsys):
    line = f"{patients(False)} model=custom model._target_=nets.Tiny"
    assert "data.public_fraction=0.1" in refused(line, capsys)
    run = simulate(f"{line} data.public_fraction=0.1")
    assert run.experiment.data.input_shape == (4,) and run.metrics[-1]["test/accuracy"] > 0.85


def test_a_narrow_column_is_named(capsys):
    simulate(f"{patients(False, year=1980 + np.arange(400) % 30)} rounds=0")
    assert "hardly tell the values of year apart" in capsys.readouterr().err


@pytest.mark.parametrize(("protect", "is_noted"), [("auto", True), ("true", False)])
def test_report_says_where_a_baseline_is_prepared_otherwise(protect, is_noted, capsys):
    line = f"-m {patients(False)} rounds=1 data.protect={protect} name=sweep"
    assert cli(line.replace("=gaussian", "=none,gaussian")) == 0
    capsys.readouterr()
    assert cli("report outputs/sweep") == 0
    assert ("give it data.protect=true" in capsys.readouterr().out) == is_noted
