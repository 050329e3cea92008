"""A run continues only with the same frozen weights, the same state and the same inputs."""

import json
import signal
from pathlib import Path

import pytest
import torch
from support import (
    TESTS,
    assert_close,
    assert_same_run,
    cli,
    metrics_of,
    model_of,
    record_of,
    refused,
    uneven,
)

from fedrun.runs import job
from fedrun.support import usercode

FROZEN = "model=custom model._target_=odd_models.FrozenStart"


def make_record_old(folder):
    """Remove the keys from a run's record that the first release did not store."""
    keys = record_of(TESTS / "runs/format1")
    record = {key: value for key, value in record_of(folder).items() if key in keys}
    Path(folder, "run.json").write_text(json.dumps(record))


@pytest.mark.slow
def test_a_branch_with_another_seed_has_the_whole_model():
    line = f"{uneven()} {FROZEN} rounds=2 partition.seed=0"
    assert cli(f"{line} name=first") == 0
    for seed, origin, name in [(1, "first", "second"), (2, "second", "third")]:
        assert cli(f"{line} seed={seed} start_from=outputs/{origin} name={name}") == 0
        assert_same_run("outputs/first", f"outputs/{name}")
    assert cli("resume outputs/third rounds=3 workers=2") == 0
    assert_close(*(model_of(f"outputs/{name}")["first.weight"] for name in ("first", "third")))


@pytest.mark.parametrize("is_old", [False, True])
def test_a_changed_pretrained_file_is_refused(is_old, capsys):
    torch.save(torch.eye(6), "trunk.pt")
    line = f"{uneven()} {FROZEN} +model.file=trunk.pt rounds=1"
    assert cli(f"{line} name=run") == 0
    if is_old:
        make_record_old("outputs/run")
    torch.save(2 * torch.eye(6), "trunk.pt")
    assert "other frozen weights" in refused("resume outputs/run rounds=2", capsys)
    assert "other frozen weights" in refused(f"{line} start_from=outputs/run", capsys)
    torch.save(torch.eye(6), "trunk.pt")
    assert cli("resume outputs/run rounds=2") == 0


def test_state_keeps_its_types_through_a_resume():
    line = f"{uneven()} algo=custom algo._target_=toys.OwnTypes"
    assert cli(f"{line} rounds=4 name=whole") == cli(f"{line} rounds=2 name=parts") == 0
    assert cli("resume outputs/parts rounds=4") == 0
    assert_same_run("outputs/whole", "outputs/parts")


def interrupt_after_one_job(line, monkeypatch):
    def train(next_job, *arguments, **options):
        if list(next_job.folder.parent.glob("*/run.json")):
            signal.raise_signal(signal.SIGINT)
        return real_train(next_job, *arguments, **options)

    real_train = job.train
    with monkeypatch.context() as patch:
        patch.setattr(job, "train", train)
        assert cli(line) == 130


@pytest.mark.parametrize("again", ["resume outputs/sweep", "the same command"])
@pytest.mark.parametrize("changed", ["data.npz", "own.Own"])
def test_a_sweep_does_not_go_on_with_other_inputs(changed, again, capsys, monkeypatch):
    source = "import fedrun\nclass Own(fedrun.Algorithm): ...\n"
    Path("own.py").write_text(source)
    algo = "algo=custom algo._target_=own.Own"
    line = f"-m {uneven()} {algo} data.max_client_size=9,8 rounds=1 name=sweep"
    interrupt_after_one_job(line, monkeypatch)
    if changed == "data.npz":
        uneven((23, 9, 16, 1, 6))
    else:
        Path("own.py").write_text(f"{source}# edited")
    assert f"{changed} has changed since" in refused(line if "same" in again else again, capsys)
    assert len(list(Path("outputs/sweep").glob("*/run.json"))) == 1
    uneven()
    Path("own.py").write_text(source)
    assert cli("resume outputs/sweep") == 0


def test_a_table_of_runs_on_different_data_says_so(capsys):
    assert cli(f"-m {uneven()} algo=fedavg,fednova rounds=1 name=sweep") == 0
    assert "changed between them" not in capsys.readouterr().out
    assert cli(f"-m {uneven((23, 9, 16, 1, 6))} algo=fedprox,scaffold rounds=1 name=sweep") == 0
    assert "data.npz changed between them" in capsys.readouterr().out


def test_a_finished_run_gets_what_it_lacks():
    line = f"{uneven()} rounds=2 name=run"
    assert (
        cli(line)
        == cli(f"{line} eval.final=true")
        == cli("resume outputs/run eval.train=true")
        == 0
    )
    last, whole = metrics_of("outputs/run")[-1], model_of("outputs/run")
    assert last["final/loss"] == last["test/loss"] and "train/global_loss" in last
    Path("outputs/run/model.pt").write_bytes(Path("outputs/run/model.pt").read_bytes()[:300])
    assert cli("resume outputs/run") == 0
    assert_close(model_of("outputs/run"), whole)


def test_a_large_package_is_recorded_as_one_digest(monkeypatch, capsys):
    Path("libs/big").mkdir(parents=True)
    for number in range(150):
        Path(f"libs/big/m{number}.py").write_text(
            f"def later():\n    from big import m{number + 1}"
        )
    Path("libs/big/__init__.py").write_text("from big import m0")
    Path("own.py").write_text("import big, fedrun\nclass Own(fedrun.Algorithm): ...")
    monkeypatch.syspath_prepend("libs")
    assert list(usercode.sources("own.Own")) == ["own", "big (package)"]
    assert cli(f"{uneven()} algo=custom algo._target_=own.Own rounds=1 name=run") == 0
    Path("libs/big/m149.py").write_text("EDITED = True")
    assert "big (package), now" in refused("resume outputs/run rounds=2", capsys)


def test_an_old_run_says_so_where_its_continuation_is_affected(capsys):
    for name, inplace in {"plain": "false", "affected": "true"}.items():
        model = f"model=custom model._target_=odd_models.Dropping +model.inplace={inplace}"
        assert cli(f"{uneven()} {model} engine.batch_clients=1 rounds=1 name={name}") == 0
        make_record_old(f"outputs/{name}")
        assert cli(f"resume outputs/{name} rounds=2") == cli(f"report outputs/{name}") == 0
        output = capsys.readouterr()
        for text in (output.out, output.err):
            assert ("up to round 1, dropout in place" in text) == (name == "affected")


def test_a_recipe_sets_the_optimiser_and_an_old_run_resumes_with_its_former_one(capsys):
    tags = (
        "data=synthetic_tags data.clients=20 data.max_words=50 data.max_tags=5 eval.max_examples=9"
    )
    former = "server.beta2=0.99 server.bias_correction=false"
    line = f"algo=fedadam {tags}"
    assert cli(f"{line} rounds=0 name=new") == 0
    server = record_of("outputs/new")["settings"]["server"]
    assert (server["beta2"], server["bias_correction"]) == (0.999, True)
    assert (
        cli(f"{line} {former} rounds=1 name=old")
        == cli(f"{line} {former} rounds=2 name=whole")
        == 0
    )
    make_record_old("outputs/old")
    assert "fedrun resume outputs/old" in refused(f"{line} rounds=2 name=old", capsys)
    assert cli("resume outputs/old rounds=2") == 0
    assert_same_run("outputs/old", "outputs/whole")


def test_code_resumes_once_its_imports_follow_the_names_that_have_moved(capsys):
    body = "class Mine(FedAvg): ...\n"
    today = "from fedrun import Algorithm\nfrom fedrun.algorithms.fedavg import FedAvg\n"
    Path("moved.py").write_text(today + body)
    assert cli(f"{uneven()} algo=custom algo._target_=moved.Mine rounds=1 name=run") == 0
    as_released = {"moved": f"from fedrun.algorithms import Algorithm, FedAvg\n{body}"}
    Path("outputs/run/code.json").write_text(json.dumps({"format": 2, "sources": as_released}))

    other_class = today.replace("fedavg import FedAvg", "fedprox import FedProx as FedAvg")
    Path("moved.py").write_text(other_class + body)
    assert "other code of yours" in refused("resume outputs/run rounds=2", capsys)
    Path("moved.py").write_text(today + body)
    assert cli("resume outputs/run rounds=2") == 0


def test_a_private_run_with_personal_models_goes_on_by_its_first_command():
    line = f"{uneven()} algo=ditto privacy=gaussian privacy.noise=0.1"
    assert cli(f"{line} rounds=1 name=r") == cli(f"{line} rounds=2 name=r") == 0
    assert cli(f"{line} rounds=2 name=unbroken") == 0
    assert_same_run("outputs/r", "outputs/unbroken")
