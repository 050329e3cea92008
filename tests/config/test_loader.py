"""The caching loader gives what Hydra's loader gives, whatever was composed before."""

import random
import shlex
from pathlib import Path

import pytest
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import OmegaConf
from support import EXAMPLES

from fedrun.config.compose import Composer
from fedrun.config.values import GROUPS

OVERRIDES = shlex.split(
    """rounds=3 +rounds=2 ++rounds=4 ~rounds rounds=??? seed=${rounds} seed=0,1 seed=range(3)
    client.lr=0.5 client={lr:0.2} client=3 ~client ~server.lr=7 clinet.lr=1 algo.mu=1 algo.tau=3
    +algo.list=[1,2] algo={mu:2} name=${oc.env:HOME} name=${now:%Y} label=${hydra:runtime.cwd}
    ~tuned ~algo +algo=fedpa algo=fedpaa a,b=1 a@b=1 a/b=1 hydra/launcher=joblib
    hydra.run.dir=a/${seed} hydra.job.name=other hydra.job.env_copy=[HOME]"""
)


def outcome(loader, overrides):
    try:
        return OmegaConf.to_container(loader.load_configuration("config", overrides, RunMode.RUN))
    except HydraException as error:
        return type(error), str(error)


@pytest.mark.parametrize("seed", range(4))
def test_random_commands_compose_as_in_plain_hydra(seed):
    rng, composer = random.Random(seed), Composer(str(EXAMPLES / "configs"))
    plain = ConfigLoaderImpl(composer.loader.config_search_path)
    choices = [f"{group}={rng.choice(composer.options(group))}" for group in rng.sample(GROUPS, 3)]
    for _ in range(5):
        overrides = [rng.choice(OVERRIDES), *choices, rng.choice(OVERRIDES[:10])]
        assert outcome(composer.loader, overrides) == outcome(plain, overrides), overrides


def write(name, text):
    Path("conf", name).parent.mkdir(parents=True, exist_ok=True)
    Path("conf", name).write_text(text)


def test_a_users_file_is_seen_to_change_appear_and_vanish():
    write("experiment/mine.yaml", "rounds: 1")
    composer, line = Composer("conf"), ["experiment=mine"]
    assert composer.run(line).settings.rounds == 1
    write("experiment/mine.yaml", "rounds: 2")
    assert composer.sweep(line).jobs[0].settings.rounds == 2
    write("tuned/fedavg_digits.yaml", "# @package _global_\nseed: 5")
    assert composer.run(line).settings.seed == 5
    Path("conf/tuned/fedavg_digits.yaml").unlink()
    assert composer.run(line).settings.seed == 0


def test_a_choice_may_depend_on_the_environment(monkeypatch):
    write("mine.yaml", "defaults:\n- config\n- override model: ${oc.env:MODEL}")
    for name in ("mlp", "cnn"):
        monkeypatch.setenv("MODEL", name)
        assert Composer("conf", "mine").run([]).settings.model.name == name
