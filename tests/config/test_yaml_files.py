from pathlib import Path

import pytest
from support import cli, record_of

from fedrun.config.compose import Composer

STARTS = ["---\n", "--- \n\n", "\ufeff", "# Mine.\n", "\ufeff---\r\n# Mine.\r\n"]


def composed(group, text):
    Path("configs", group).mkdir(parents=True)
    Path("configs", group, "mine.yaml").write_bytes(text.encode())
    return Composer("configs").run([f"{group}=mine"]).settings


@pytest.mark.parametrize("start", STARTS)
def test_the_package_header_may_follow_a_document_marker_or_a_comment(start):
    part = "algo: {_target_: mine.A, _settings_: {tau: {default: 0.5}}}"
    settings = composed("algo", f"{start}# @package _global_\nrounds: 3\n{part}")
    assert (settings.rounds, settings.algo.target, settings.algo.tau) == (3, "mine.A", 0.5)


def test_a_header_after_the_first_key_is_only_a_comment():
    settings = composed("algo", "---\n_target_: mine.A\n# @package _global_\ntau: 2")
    assert (settings.algo.target, settings.algo.tau) == ("mine.A", 2)


def test_an_experiment_needs_no_header():
    assert composed("experiment", "---\nrounds: 3").rounds == 3


@pytest.mark.parametrize("group", ["experiment", "algo"])
@pytest.mark.parametrize("text", ["", "---\n", "# Later.\n"])
def test_an_empty_file_changes_nothing(group, text):
    assert composed(group, text) == Composer().run([]).settings


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["joblib hydra.launcher.n_jobs=2", "submitit_local"])
def test_a_launcher_reads_them_too(launcher):
    composed("experiment", "---\n# @package _global_\nrounds: 1")
    assert cli(f"-m -cd configs experiment=mine seed=0,1 hydra/launcher={launcher} name=s") == 0
    assert record_of("outputs/s/seed=1")["round"] == 1
