"""From YAML files and settings to a part, and what is said about one that is wrong."""

import csv
import io
from pathlib import Path
from textwrap import dedent

import pytest
from support import EXAMPLES, cli, metrics_of, record_of, refused, simulate, uneven

from fedrun.config.compose import Composer
from fedrun.engine.setup.experiment import Experiment
from fedrun.runs import checkpoint


def own(group, source):
    Path("own.py").write_text(f"import fedrun, torch\nfrom fedrun.tasks import *\n{dedent(source)}")
    return f"{group}=custom {group}._target_=own.Own"


def own_yaml(name, text):
    Path("conf", name).parent.mkdir(parents=True, exist_ok=True)
    Path("conf", name).write_text(text)


@pytest.mark.parametrize(
    ("group", "base", "member", "hint"),
    [
        ("algo", "fedrun.Algorithm", "def client_updates(self, clients): ...", "client_update?"),
        ("algo", "fedrun.Algorithm", "def aggregate(self, rows): ...", "The hooks are"),
        ("algo", "fedrun.Algorithm", "def loss(self, batch): return batch.loss()", "Own.loss"),
        ("algo", "fedrun.Algorithm", "client_states = ('c',)", "client_state?"),
        ("attack", "fedrun.Stage", "def sent(*_): ...\n    def adjust(_, m, s): return m", "send?"),
        ("task", "Multiclass", "def metric(self, counts): ...", "metrics?"),
        ("logger", "fedrun.Logger", "def on_round(self, row): ...", "Own.on_round"),
    ],
)
def test_an_unknown_hook_is_reported(group, base, member, hint, capsys):
    part = own(group, f"class Own({base}):\n    {member}")
    assert cli(f"{uneven()} {part} rounds=0") == 0
    message = capsys.readouterr().err
    assert "has no effect" in message and hint in message


def test_helpers_and_settings_are_no_unknown_hooks():
    source = """
    from dataclasses import dataclass
    @dataclass
    class Own(fedrun.Algorithm):
        unread: float = 1.0
        FACTOR = 2
        @property
        def local(self): return Own.FACTOR
        @staticmethod
        def scaled(delta, by): return delta * by
        def _private(self): ...
        def server_gradient(self, mean, server): return self.scaled(mean["delta"], self.local)
    """
    assert simulate(f"{own('algo', source)} rounds=0").experiment.warnings == []


UPDATE = "class Own(fedrun.Algorithm):\n  def client_update(self, c): return {{'delta': {}}}"
DRAW = "class Own(fedrun.Participation):\n  def draw(self, p): return {}"
STAGE = "class Own(fedrun.Stage):\n  def {}(self, given, other): {}"
TASK = "class Own(Multiclass):\n  def {}(self, outputs, targets): return {}"


@pytest.mark.parametrize(
    ("group", "source", "message"),
    [
        ("algo", UPDATE.format("c.train(loss=lambda b: b.loss().mean())"), "for each row"),
        ("algo", UPDATE.format("c.train(gradient=lambda w, at: at(w).sum())"), "[clients, param"),
        (
            "algo",
            UPDATE.format("c.train(loss=fedrun.Batch.loss)") + "\n  subspace = True",
            "Remove `sub",
        ),
        (
            "algo",
            "class Own(fedrun.Algorithm):\n  def local_parameters(*_): return ['bais']",
            "bias?",
        ),
        ("algo", "class Own: ...", "fedrun.Algorithm"),
        ("participation", "class Own(fedrun.Participation): ...", "must define draw"),
        ("participation", DRAW.format("[0, 1]"), "fedrun.Cohort"),
        ("participation", DRAW.format("fedrun.Cohort([1, 1])"), "distinct"),
        ("participation", DRAW.format("fedrun.Cohort(p.sizes > 0)"), "whole numbers"),
        ("participation", DRAW.format("fedrun.Cohort([0], weights=p.sizes)"), "for each id"),
        ("participation", DRAW.format("fedrun.Cohort([0], staleness=[1])"), "pending"),
        ("compress", STAGE.format("aggregate", "..."), "aggregate= instead"),
        ("compress", STAGE.format("send", "return given['delta']"), 'dict whose "delta"'),
        ("compress", STAGE.format("send", "other.state['e'] = 1; return given"), "declares"),
        ("privacy", STAGE.format("adjust", "other.start.zero_(); return given"), "read only"),
        ("attack", STAGE.format("gather", "other.shares[0] = 0; return given"), "read only"),
        ("aggregate", STAGE.format("agregate", "..."), "Did you mean aggregate?"),
        ("participation", DRAW.format("fedrun.Cohort([0], steps=[999])"), "raise client.epochs"),
        ("aggregate", STAGE.format("aggregate", "return given"), "shape [213]"),
        ("task", TASK.format("loss", "outputs.square().mean()"), "reduction='none'"),
        ("task", TASK.format("gradient", "outputs - targets"), "not the gradient"),
    ],
)
def test_a_part_that_breaks_its_contract_gets_a_message(group, source, message, capsys):
    assert message in refused(f"{uneven(shape=(70,))} {own(group, source)} rounds=1", capsys)


def test_a_stage_that_drops_the_buffers_is_refused(capsys):
    part = own("compress", STAGE.format("send", "return {'delta': given['delta']}"))
    line = f"{uneven()} {part} model=custom model._target_=toy_parts.normed"
    assert "'model.buffers' too" in refused(line, capsys)


def test_a_task_decides_how_labels_are_read_or_is_refused(capsys):
    part = own("task", "class Own(Regression): ...")
    assert "test/rmse" in simulate(f"{uneven()} {part} rounds=0").metrics[0]
    assert "is read as multiclass" in refused(part, capsys)


def test_rows_that_do_not_fit_are_refused_before_training(monkeypatch, capsys):
    monkeypatch.setattr("fedrun.support.limits.memory", lambda: 1e5)
    assert "(see cohort)" in refused("aggregate=custom aggregate._target_=rounds.Median", capsys)


def test_report_goes_by_a_declared_direction(capsys):
    source = """
    class Own(Multiclass):
        metric_directions = {"surprise": "lower"}
        def row_metrics(self, outputs, targets): return {"surprise": self.loss(outputs, targets)}
    """
    assert cli(f"{own('task', source)} rounds=3 name=run") == 0
    target = metrics_of("outputs/run")[2]["test/surprise"]
    capsys.readouterr()
    assert cli(f"report outputs --metric test/surprise --target {target} --format csv") == 0
    assert next(csv.DictReader(io.StringIO(capsys.readouterr().out)))["rounds_to_target"] == "2.0"


def test_a_mixed_sweep_leaves_a_siblings_settings_unused(capsys):
    line = f"-m --config-dir {EXAMPLES / 'configs'} {uneven()} rounds=0 name=s"
    keys = "algo.alpha=0.3 algo.tau=0.5 algo.strength=0"
    assert cli(f"{line} algo=feddyn,clipped,adjusted {keys}") == 0
    unused = [own.rpartition(": ")[2] for own in capsys.readouterr().err.splitlines()]
    assert unused == [
        "algo.tau, algo.strength.",
        "algo.alpha, algo.strength.",
        "algo.alpha, algo.tau.",
    ]
    stored = [
        record_of(f"outputs/s/algo={name}")["settings"]["algo"] for name in ("clipped", "adjusted")
    ]
    assert (stored[0]["tau"], stored[1]["strength"]) == (0.5, 0.0)
    assert cli("resume outputs/s rounds=1") == 0  # without the YAML files
    assert "0 or more" in refused(f"{line} algo=adjusted algo.strength=-1", capsys)


def algorithm_of(line, config_dir=None):
    return Experiment(Composer(config_dir).run(line.split()).settings).algorithm


def test_the_users_names_win_over_later_built_in_ones():
    source = """
    class Own(fedrun.Algorithm):
        def __init__(self, radius=7, **more): self.got = radius, more
    """
    part = own("algo", source)
    assert algorithm_of(f"{part} +algo.alpha=-2 algo.mu=1").got == (7, {"alpha": -2})
    own_yaml("algo/feddyn.yaml", "name: custom\n_target_: own.Own\nradius: big")
    assert algorithm_of("algo=feddyn", "conf").got == ("big", {})


def test_a_needed_argument_gets_the_default_of_the_part_that_it_comes_from(capsys):
    plain = "class Own(fedrun.Algorithm):\n  def __init__(self, {0}): self.mu = {0}"
    assert algorithm_of(own("algo", plain.format("mu"))).mu == 0.01
    assert "+algo.NAME=VALUE" in refused(own("algo", plain.format("alpha")), capsys)
    heir = "from fedrun.algorithms.moon import Moon\nclass Own(Moon): ..."
    assert algorithm_of(own("algo", heir)).mu == 1


def test_released_imports_still_work():
    from fedrun.algorithms.base import Algorithm, Server

    from fedrun.algorithms import FedAvg, FedNova, FedPA, FedProx, Scaffold

    assert all(issubclass(kind, Algorithm) for kind in (FedAvg, FedNova, FedPA, FedProx, Scaffold))
    assert Server(1, 0.5, {}).log == {}


def test_a_malformed_declaration_names_its_file(capsys):
    own_yaml("algo/mine.yaml", "_target_: mine.Clipped\n_settings_: {tau: 1.0}")
    assert "mine.yaml: each of its _settings_" in refused("--config-dir conf algo=mine", capsys)


def test_a_branch_drops_only_the_state_of_the_parts_that_it_changes(capsys):
    line = f"{uneven()} algo=scaffold compress=custom compress._target_=toy_parts.TopK"
    assert cli(f"{line} rounds=1 name=first") == 0
    for change, kept in {"algo=fedavg": "compress/error", "compress=none": "c"}.items():
        assert cli(f"{line} {change} rounds=1 start_from=outputs/first hydra.run.dir={kept}") == 0
        assert "its state is dropped" in capsys.readouterr().err
        assert list(checkpoint.load(Path(kept))[0].state["clients"][0]) == [kept]


@pytest.mark.parametrize(
    ("name", "text", "tau"),
    [
        ("heir", "defaults: [first]\ntau: 3", 3),
        ("silent", "defaults: [first]", 2),
        ("sub/deep", "_target_: mine.Clipped\ntau: 4", 4),
        ("copied", "name: fedprox\n_target_: mine.Clipped\ntau: 5", 5),
        ("named", "name: named\n_target_: mine.Clipped\ntau: 6", 6),
    ],
)
def test_a_file_that_names_the_users_code_runs_it(name, text, tau):
    own_yaml("algo/first.yaml", "_target_: mine.Clipped\n_settings_: {tau: {default: 2.0}}")
    own_yaml(f"algo/{name}.yaml", text)
    assert algorithm_of(f"algo={name}", "conf").tau == tau


def test_a_target_that_a_built_in_choice_hides_is_reported(capsys):
    own_yaml("experiment/e.yaml", "# @package _global_\nalgo: {_target_: mine.Clipped}")
    Composer("conf").run(["experiment=e"])
    assert "mine.Clipped is unused" in capsys.readouterr().err


def test_own_settings_keep_their_numbers_and_are_suggested(capsys):
    own_yaml("attack/a.yaml", "_target_: a.B\n_settings_: {victims: {default: [0, 1]}}")
    assert Composer("conf").run(["attack=a"]).settings.attack.victims == [0, 1]
    assert "attack.victims?" in refused("--config-dir conf attack=a attack.victim=1", capsys)


def test_a_group_of_the_users_own_may_have_the_name_of_a_later_one():
    own_yaml("task/slow.yaml", "# @package _global_\nclient: {lr: 0.125}")
    assert Composer("conf").run(["+task=slow"]).settings.client.lr == 0.125
