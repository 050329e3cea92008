import subprocess
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
import yaml
from packaging.requirements import Requirement
from support import EXAMPLES, ROOT, cli, refused, settings_of

from fedrun.config import catalog, values
from fedrun.config.compose import Composer
from fedrun.config.overrides import apply_overrides
from fedrun.config.schema import Settings
from fedrun.config.setting import format_value
from fedrun.config.values import GROUPS
from fedrun.errors import UsageError


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("client.lrr=1", "Did you mean client.lr?"),
        ("+client.lrr=1", "Did you mean client.lr?"),
        ("+typo=1", "no setting typo"),
        ("lr=1", "client.lr or server.lr"),
        ("+algo.gamma=1", "algo=custom"),
        ("algo=fedpaa", "Did you mean fedpa?"),
        ("client.lr=-1", "client.lr=-1 must be a number (above 0)"),
        ("client.epochs=1.5", "whole number"),
        ("rounds=true", "whole number"),
        ("-m seed=range(3,1)", "no jobs"),
        ("cohort=some", "or all"),
        ("server.optimizer=adamw", "sgd, adagrad, adam or yogi"),
        ("client=3", "group of settings"),
        ("seed=0,1", "Add -m"),
        ("client.lr=tag(log,interval(0.1,1))", "Search it with fedrun tune"),
        ("name=../up", "inside outputs/"),
        ("device=gpu", "auto, cpu, cuda"),
        ("device=cuda:99", "device=cpu"),
        ("reprot", "Did you mean report?"),
        ("algo=custom", "algo._target_"),
        ("algo=custom algo._target_=nowhere.Thing", "no module nowhere"),
        ("algo=custom algo._target_=mine.Cliped", "Did you mean Clipped?"),
        ("algo=custom algo._target_=mine.Clipped +algo.tua=1", "Clipped(tau)"),
        ("data=table", "data.path"),
        ("data=table data.path=absent.csv client.lr=0", "client.lr"),
        ("-m client.lr=0.1,-1", "client.lr=-1"),
        ("-m seed=0,0", "own folder"),
        ("seed=${nothing}", "nothing"),
    ],
)
def test_a_bad_setting_ends_with_status_2_and_leaves_no_folder(line, message, capsys):
    assert message in refused(line, capsys)
    assert not list(Path("outputs").glob("*"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_cuda_does_not_fall_back_to_the_cpu(capsys):
    assert "sees 0 GPUs" in refused("device=cuda", capsys)


def test_later_wins():
    recipe = settings_of("data=cifar100 algo=fedpa")
    assert (recipe.model.name, recipe.partition.name, recipe.algo.burn_in_rounds) == (
        "resnet18",
        "pachinko",
        400,
    )
    assert (recipe.client, recipe.server) == (
        settings_of("data=cifar100").client,
        settings_of("data=cifar100").server,
    )
    tuned = settings_of("algo=fedadam data=fed_cifar100")
    assert settings_of("algo=fedyogi data=text").server.epsilon == 1e-5
    assert (tuned.client.lr, tuned.server.optimizer, tuned.server.epsilon) == (0.0316, "adam", 0.1)
    preset = settings_of("experiment=fedpa_cifar100 client.lr=0.5")
    assert (preset.data.name, preset.model.name, preset.client.lr) == (
        "fed_cifar100",
        "resnet18_tff",
        0.5,
    )
    assert (
        settings_of("experiment=ntk_theorem data=cifar10 partition=dirichlet").client.batch_size
        == "full"
    )


@pytest.mark.parametrize("group", GROUPS)
def test_every_choice_composes_round_trips_and_lets_fedpa_sample(group):
    for option in Composer().options(group):
        settings = settings_of(
            f"{group}={option} {group}._target_=a.b" if option == "custom" else f"{group}={option}"
        )
        assert values.parse(yaml.safe_load(yaml.safe_dump(values.nested(settings)))) == settings
        assert group == "experiment" or getattr(settings, group).name == option
        if group == "data":
            assert settings.algo.burn_in_rounds < settings.rounds
            assert settings.algo.burn_in_epochs < settings.client.epochs


def test_paths_need_no_quoting_for_hydra():
    path = "données (1)/algo=a,seed=0's.csv"
    assert Composer().run([f"data.path={path}"]).settings.data.path == str(Path(path).resolve())


def test_a_users_file_is_found_and_wins_over_a_built_in_one_with_one_notice(capsys):
    assert cli(f"algo=clipped --config-dir {EXAMPLES / 'configs'} algo.tau=0.5 --cfg job") == 0
    assert yaml.safe_load(capsys.readouterr().out)["algo"]["tau"] == 0.5
    Path("conf/algo").mkdir(parents=True)
    Path("conf/algo/fedavg.yaml").write_text("_target_: a.B\n_settings_: {mu: {default: -1}}")
    jobs = Composer("conf").sweep(["seed=0,1"]).jobs
    assert [(job.settings.algo.target, job.settings.algo.mu) for job in jobs] == [("a.B", -1)] * 2
    [notice] = capsys.readouterr().err.splitlines()
    assert "algo/fedavg.yaml, algo.mu" in notice
    Path("conf/config.yaml").write_text("rounds: 3")
    assert "Rename it" in refused("--config-dir conf", capsys)


def test_help_shows_the_groups_without_importing_torch():
    command = [sys.executable, "-X", "importtime", "-m", "fedrun", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "fedrun algo=fedpa data=cifar100" in done.stdout and "pachinko" in done.stdout
    assert " torch" not in done.stderr


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("fedrun algo=fedp", "algo=fedpa algo=fedper algo=fedproto algo=fedprox"),
        ("fedrun inspect client.ep", "client.epochs="),
        ("fedrun -m seed=0,1 client.ep", "client.epochs="),
    ],
)
def test_shell_completion(line, expected, monkeypatch, capsys):
    monkeypatch.setenv("COMP_LINE", line)
    assert cli("-sc query=bash") == 0
    assert capsys.readouterr().out.strip() == expected


def reference_table():
    def row(key, setting, users):
        name = f"`{key}` †" if values.may_change_on_resume(key) else f"`{key}`"
        users = f" For {', '.join(f'`{user}`' for user in users)}." if users else ""
        cells = name, f"`{format_value(setting.default)}`", setting.allowed, setting.doc + users
        return f"| {' | '.join(cells)} |\n"

    rows = {}
    for key, setting in values.SCHEMA.items():
        group, _, name = key.rpartition(".")
        if group not in values.PART_GROUPS or name not in ("name", "_target_"):
            users = setting.only.partition("=")[2]
            rows.setdefault(group, []).append(row(key, setting, users.split(",") if users else []))
        elif name == "name":
            users = {}
            for option, part in catalog.built_in(group).items():
                for declared in part.settings.items():
                    users.setdefault(declared, []).append(option)
            rows[group] = [
                row(f"{group}.{name}", declared, parts) for (name, declared), parts in users.items()
            ]
    head = "| Setting | Default | Values | Meaning |\n| --- | --- | --- | --- |\n"
    return head + "".join(line for lines in rows.values() for line in lines)


def test_the_settings_page_matches_the_schema():
    table = reference_table()
    assert table in (ROOT / "docs/settings.md").read_text(), f"Its table should read:\n{table}"


def test_a_launcher_takes_a_folder_with_a_quote_in_its_path():
    numbers = []
    composed = Composer().sweep(["hydra/launcher=joblib", "hydra.launcher.n_jobs=1"])
    composed.launch(numbers.append, Path("o'neill").resolve(), range(1))
    assert numbers == [0]


def test_hydras_own_values_can_be_interpolated():
    [job] = Composer().sweep(["data.path=${hydra:runtime.cwd}/x${hydra:job.num}"]).jobs
    assert job.settings.data.path == str(Path("x0").resolve())


@pytest.mark.parametrize("line", ["rounds,=3", "eval.x.every=3"])
def test_resume_refuses_a_malformed_key(line):
    with pytest.raises(UsageError, match="no setting"):
        apply_overrides(values.nested(Settings()), [line])


def test_hydra_settings_that_have_no_effect_are_warned_about(capsys):
    settings_of("hydra.mode=MULTIRUN +hydra.job.env_set.CUDA_VISIBLE_DEVICES=1")
    warnings = capsys.readouterr().err
    assert "hydra.mode" in warnings and "env_set" in warnings


@pytest.mark.parametrize(("typed", "read"), [("1.10", "1.1"), ("2026_01_05", "20260105")])
def test_text_that_hydra_reads_as_another_number_is_warned_about(typed, read, capsys):
    assert settings_of(f"name={typed}").name == read
    assert f"name={typed} is read as {read}" in capsys.readouterr().err
    assert settings_of(f"name='{typed}' data.label={read} client.lr=1.10").name == typed
    assert not capsys.readouterr().err


@pytest.mark.parametrize("typed", ["café", "実験2", "a=1.10", "'a,1.10,b'", "1.2.3", "-", "+"])
def test_other_text_passes_without_a_warning(typed, capsys):
    assert settings_of(f"name={typed}").name == typed.strip("'")
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        ("client.learning_rate", "client.lr"),
        ("server_learning_rate", "server.lr"),
        ("clients_per_round", "cohort"),
        ("num_rounds", "rounds"),
        ("server.num_rounds", "rounds"),
        ("local_epochs", "client.epochs"),
        ("num_clients", "partition.clients"),
        ("batch_size", "client.batch_size"),
        ("strategy.proximal_mu", "algo.mu"),
        ("clinet.momentum", "client.momentum"),
        ("dataset", "data"),
        ("dp.epsilon", "privacy.epsilon"),
        ("client.epsilon", None),
        ("client.nesterov", None),
    ],
)
def test_other_tools_names_lead_to_the_right_key_or_to_none(key, meant, capsys):
    message = refused(f"{key}=1", capsys)
    assert f"Did you mean {meant}?" in message if meant else "Did you mean" not in message


def test_cfg_shows_hydras_settings_and_any_part_of_them(capsys):
    assert cli("hydra/launcher=joblib --cfg hydra -p hydra.launcher") == 0
    output = capsys.readouterr().out
    assert output.startswith("# @package hydra.launcher") and yaml.safe_load(output)["n_jobs"] == -1
    assert cli("--cfg all --package client.lr") == 0
    assert capsys.readouterr().out == "0.3\n"
    assert "Did you mean launcher?" in refused("--cfg hydra -p hydra.luncher", capsys)


def test_a_launcher_goes_by_its_class_and_takes_jobs_in_batches():
    Path("conf/hydra/launcher").mkdir(parents=True)
    Path("conf/hydra/launcher/mine.yaml").write_text("defaults: [joblib]\nn_jobs: 4")
    line = ["hydra/launcher=mine", "seed=range(5)"]
    assert Composer("conf").sweep(line).parallel_jobs(16) == 4
    composed = Composer("conf").sweep([*line, "hydra.sweeper.max_batch_size=3"])
    assert (composed.parallel_jobs(16), composed.batches()) == (3, [range(3), range(3, 5)])


def test_the_oldest_tensorboard_that_is_allowed_does_without_pkg_resources():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    [wanted] = [Requirement(line) for line in project["dependencies"] if "tensorboard" in line]
    assert "2.20.0" not in wanted.specifier and version("tensorboard") in wanted.specifier
