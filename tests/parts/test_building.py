"""From YAML files and settings to a part, and what is said about one that is wrong."""

import csv
import io
from pathlib import Path
from textwrap import dedent

import pytest
from support import EXAMPLES, cli, metrics_of, record_of, refused, simulate, uneven

from fedrun.config import conditions, values
from fedrun.config.compose import Composer
from fedrun.engine.setup.experiment import Experiment
from fedrun.runs import checkpoint


def write_part(group, source):
    Path("plugin.py").write_text(
        f"import fedrun, torch\nfrom fedrun.tasks import *\n{dedent(source)}"
    )
    return f"{group}=custom {group}._target_=plugin.Own"


def write_yaml(name, text):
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
    part = write_part(group, f"class Own({base}):\n    {member}")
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
    assert simulate(f"{write_part('algo', source)} rounds=0").experiment.warnings == []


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
    assert message in refused(f"{uneven(shape=(70,))} {write_part(group, source)} rounds=1", capsys)


def test_a_stage_that_drops_the_buffers_is_refused(capsys):
    part = write_part("compress", STAGE.format("send", "return {'delta': given['delta']}"))
    line = f"{uneven()} {part} model=custom model._target_=toy_parts.normed"
    assert "'model.buffers' too" in refused(line, capsys)


def test_a_task_decides_how_labels_are_read_or_is_refused(capsys):
    part = write_part("task", "class Own(Regression): ...")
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
    assert cli(f"{write_part('task', source)} rounds=3 name=run") == 0
    target = metrics_of("outputs/run")[2]["test/surprise"]
    capsys.readouterr()
    assert cli(f"report outputs --metric test/surprise --target {target} --format csv") == 0
    assert next(csv.DictReader(io.StringIO(capsys.readouterr().out)))["rounds_to_target"] == "2.0"


def test_a_mixed_sweep_leaves_a_siblings_settings_unused(capsys):
    line = f"-m --config-dir {EXAMPLES / 'configs'} {uneven()} rounds=0 name=s"
    keys = "algo.alpha=0.3 algo.tau=0.5 algo.strength=0"
    assert cli(f"{line} algo=feddyn,clipped,adjusted {keys}") == 0
    unused = [line.rpartition(": ")[2] for line in capsys.readouterr().err.splitlines()]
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


def test_the_users_names_win_over_built_in_ones():
    source = """
    class Own(fedrun.Algorithm):
        def __init__(self, radius=7, **more): self.got = radius, more
    """
    part = write_part("algo", source)
    assert algorithm_of(f"{part} +algo.alpha=-2 algo.mu=1").got == (7, {"alpha": -2})
    write_yaml("algo/feddyn.yaml", "name: custom\n_target_: plugin.Own\nradius: big")
    assert algorithm_of("algo=feddyn", "conf").got == ("big", {})


def test_a_needed_argument_gets_the_default_of_the_part_that_it_comes_from(capsys):
    plain = "class Own(fedrun.Algorithm):\n  def __init__(self, {0}): self.mu = {0}"
    assert algorithm_of(write_part("algo", plain.format("mu"))).mu == 0.01
    assert "+algo.NAME=VALUE" in refused(write_part("algo", plain.format("alpha")), capsys)
    heir = "from fedrun.algorithms.moon import Moon\nclass Own(Moon): ..."
    assert algorithm_of(write_part("algo", heir)).mu == 1


def test_a_malformed_declaration_names_its_file(capsys):
    write_yaml("algo/mine.yaml", "_target_: mine.Clipped\n_settings_: {tau: 1.0}")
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
    write_yaml("algo/first.yaml", "_target_: mine.Clipped\n_settings_: {tau: {default: 2.0}}")
    write_yaml(f"algo/{name}.yaml", text)
    assert algorithm_of(f"algo={name}", "conf").tau == tau


def test_a_target_that_a_built_in_choice_hides_is_reported(capsys):
    write_yaml("experiment/e.yaml", "# @package _global_\nalgo: {_target_: mine.Clipped}")
    Composer("conf").run(["experiment=e"])
    assert "mine.Clipped is unused" in capsys.readouterr().err


def test_a_users_settings_keep_their_numbers_and_are_suggested(capsys):
    write_yaml("attack/a.yaml", "_target_: a.B\n_settings_: {victims: {default: [0, 1]}}")
    assert Composer("conf").run(["attack=a"]).settings.attack.victims == [0, 1]
    assert "attack.victims?" in refused("--config-dir conf attack=a attack.victim=1", capsys)


def test_a_users_file_in_a_built_in_group_may_set_any_key():
    write_yaml("task/slow.yaml", "# @package _global_\nclient: {lr: 0.125}")
    assert Composer("conf").run(["task=slow"]).settings.client.lr == 0.125


def test_a_users_traits_are_stored_but_neither_inherited_nor_passed_to_the_code(capsys):
    write_part("algo", "class Own(fedrun.Algorithm):\n  def __init__(self, **kw): assert not kw")
    write_yaml("algo/same.yaml", "_target_: plugin.Own\n_traits_: {fedavg_rounds: all}")
    write_yaml("algo/heir.yaml", "defaults: [same]")
    write_yaml("algo/copy.yaml", "defaults: [fedavg]\n_target_: plugin.Own")
    assert cli(f"-m -cd conf {uneven()} algo=same,heir,copy rounds=2 name=s") == 0
    assert not capsys.readouterr().err
    assert cli("resume outputs/s rounds=3") == cli("report outputs/s") == 0
    stored = {
        name: record_of(f"outputs/s/algo={name}")["settings"] for name in ("same", "heir", "copy")
    }
    assert values.parse(stored["same"]).algo.traits.fedavg_rounds == "all"
    assert "_traits_" not in stored["heir"]["algo"] | stored["copy"]["algo"]
    other_code = Composer("conf").run(["algo=same", "algo.name=custom", "algo._target_=a.B"])
    assert other_code.settings.algo.traits.fedavg_rounds == "none"


def test_a_users_model_gets_its_recipe_from_its_traits():
    source = """
    from fedrun.contracts.model import ModelHooks
    class Hooks(ModelHooks):
        def choose_recipe(self, config): return "full"
    """
    write_part("model", source)
    write_yaml("model/ordered.yaml", "_target_: a.B\n_traits_: {needs_sequences: true}")
    write_yaml("model/hooked.yaml", "_target_: a.B\n_traits_: {hooks: plugin.Hooks}")
    ordered, hooked = Composer("conf").sweep(["model=ordered,hooked"]).jobs
    assert (ordered.settings.client.lr, hooked.settings.client.lr) == (0.003, 5e-5)
    assert hooked.settings.targets == ["a.B", "plugin.Hooks"]


def test_a_users_privacy_budget_makes_the_rounds_decisive_and_no_condition():
    write_yaml("privacy/p.yaml", "_target_: a.B\n_traits_: {budget: total}\ntotal: 3")
    settings = Composer("conf").run(["privacy=p"]).settings
    assert "rounds" in values.affecting_results(settings)
    assert "rounds" not in conditions.keys(settings, {})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("_target_: a.B\n_traits_: {is_liner: true}", "no trait is_liner. Did you mean is_linear?"),
        ("_target_: a.B\n_traits_: {is_linear: 3}", "is_linear=3 must be true or false"),
        ("_target_: a.B\n_traits_: {fedavg_rounds: some}", "none, burn_in or all"),
        ("_target_: a.B\n_traits_: {only_task: [a]}", "text or null"),
        ("_target_: a.B\n_traits_: [is_linear]", "mine.yaml: _traits_ must look like"),
        ("name: mlp\n_traits_: {is_linear: true}", "needs a _target_"),
    ],
)
def test_bad_traits_are_refused(text, message, capsys):
    write_yaml("model/mine.yaml", text)
    assert message in refused("--config-dir conf model=mine", capsys)
