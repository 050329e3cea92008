import importlib
import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import EXAMPLES, assert_close, assert_same_run, cli, refused

import fedrun
from fedrun.parts.objects import target_for

Clipped = runpy.run_path(EXAMPLES / "mine.py")["Clipped"]


def test_a_dict_is_the_command_line_and_load_gives_the_result_back():
    assert cli("algo=fedpa algo.burn_in_rounds=1 rounds=2 client.lr=0.25 name=typed") == 0
    settings = {"algo": {"name": "fedpa", "burn_in_rounds": 1}, "client.lr": np.float64(0.25)}
    result = fedrun.run(settings | {"rounds": 2, "name": Path("a, b=${c}")})
    assert_same_run(result.folder, "outputs/typed")
    assert fedrun.load("outputs/a, b=${c}") == result
    assert result.settings["algo.burn_in_rounds"] == 1


def test_a_class_an_object_and_a_local_class_equal_the_target():
    class Local(Clipped):
        pass

    typed = fedrun.run(["algo=custom", "algo._target_=mine.Clipped", "+algo.tau=0.1", "rounds=2"])
    imported = importlib.import_module("mine").Clipped
    for part in [
        {"algo": Clipped(0.1)},
        *({"algo": kind, "algo.tau": 0.1} for kind in (imported, Local)),
    ]:
        assert_same_run(fedrun.run(part | {"rounds": 2}).folder, typed.folder)


def test_a_module_and_arrays_are_left_as_they_were_and_give_a_model():
    x = np.random.default_rng(0).normal(size=(60, 4)).astype(np.float32)
    net = torch.nn.Linear(4, 2)
    before = net.weight.detach().clone()
    data = {"x_train": x, "y_train": x[:, 0] > 0}
    result = fedrun.run({"model": net, "data": data, "rounds": 20, "partition.clients": 3})
    assert_close(net.weight.detach(), before)
    assert (result.model()(torch.tensor(x)).argmax(1).numpy() == data["y_train"]).mean() > 0.9


@pytest.mark.slow
def test_a_sweep_gives_a_result_for_each_job_and_keeps_objects_apart(capsys):
    algos = ["fedavg", Clipped(0.1), Clipped(0.2)]
    results = fedrun.sweep({"algo": algos, "seed": range(2), "rounds": 1, "name": "s"})
    assert [result.settings["seed"] for result in results] == [0, 1] * 3
    assert len({result.metrics[-1]["test/loss"] for result in results}) == 6
    assert "Clipped_2 " in capsys.readouterr().out.rpartition("runs")[2]
    with pytest.raises(fedrun.UsageError, match="Load one of the runs"):
        fedrun.load("outputs/s")
    statuses = [
        result.status
        for result in fedrun.sweep(["algo=fedpa,fedavg", "client.epochs=1", "rounds=1"])
    ]
    assert statuses == ["failed", "finished"]


@pytest.mark.slow
def test_the_same_object_resumes_in_another_process_and_a_changed_one_is_refused(capsys):
    script = """if True:
        import fedrun, torch
        class Scaled(fedrun.Algorithm):
            factor, names = 0.5, {"a", "b", "c"}
            def client_update(self, clients):
                return {"delta": self.factor * (clients.start - clients.train())}
        torch.manual_seed(0)
        net = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))
        def run(rounds):
            return fedrun.run({"algo": Scaled(), "model": net, "rounds": rounds, "name": "r"})
    """
    subprocess.run([sys.executable, "-c", f"{script}\nrun(1)"], check=True)
    names = {"__name__": "__main__"}
    exec(script, names)
    assert len(names["run"](2).metrics) == 3
    names["Scaled"].factor = 0.6
    with pytest.raises(fedrun.UsageError, match="other settings"):
        names["run"](3)
    fedrun.parts.objects._registered.clear()
    assert "passed from Python" in refused("resume outputs/r rounds=3", capsys)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"client.rate": 1}, "no setting client.rate"),
        ({"algo": ["fedavg", "fedpa"]}, "fedrun.sweep"),
        ({"client.lr": object()}, "no place for"),
    ],
)
def test_refusals(settings, cause):
    with pytest.raises(fedrun.UsageError, match=cause):
        fedrun.run(settings)


@pytest.mark.slow
def test_the_notebook_runs():
    cells = json.loads((EXAMPLES / "notebook.ipynb").read_text())["cells"]
    names = {"__name__": "__main__"}
    for cell in [cell for cell in cells if cell["cell_type"] == "code"]:
        exec("".join(cell["source"]), names)
    assert [result.status for result in names["results"]] == ["finished"] * 6
    assert names["accuracy"] > 0.8


@pytest.mark.parametrize(
    "code",
    [
        "MU = {}\nclass A:\n  def f(self): return lambda w: MU * w",
        "MU = {}\nclass A:\n  def f(self): return [MU for _ in 'ab']",
        "class A:\n  _tau = {}",
        "class A:\n  @staticmethod\n  def _f(): return {}",
        "class A:\n  @property\n  def _f(self): return {}",
    ],
)
def test_an_edit_anywhere_in_a_notebooks_class_makes_it_another(code):
    def target(value):
        exec(code.format(value), names := {"__name__": "__main__"})
        return target_for(names["A"], "algo")

    assert target(1) == target(1) != target(2)


def test_an_algorithm_that_needs_the_settings_gives_a_client_its_model():
    result = fedrun.run(["algo=fedep", "rounds=1"])
    assert_close(result.model(client=0).state_dict(), result.model().state_dict())
