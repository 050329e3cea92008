import yaml
from support import EXAMPLES, cli, refused

from fedrun.commands.explain import explain
from fedrun.config import values
from fedrun.config.compose import Composer


def test_every_setting_and_choice_is_explained(capsys):
    composer = Composer()
    for key, setting in values.all_settings().items():
        explain(composer, key)
        assert setting.doc.replace("`", "") in " ".join(capsys.readouterr().out.split()), key
    for word in [f"{group}={name}" for group in values.GROUPS for name in composer.options(group)]:
        explain(composer, word)
        assert capsys.readouterr().out.splitlines()[1].startswith("    "), word


def test_a_key_has_each_parts_own_meaning_and_the_users_too(capsys):
    assert cli(f"--config-dir {EXAMPLES}/configs --help algo.mu algo.strength") == 0
    shown = capsys.readouterr().out
    assert all(text in shown for text in ("algo=ditto:", "algo=fedprox:", "0 is FedAvg."))
    assert "client.lr" in refused("--help client.learning_rate", capsys)


def test_cfg_previews_a_sweep(capsys):
    assert cli("-m algo=fedavg,fedpa seed=0,1 client.lr=0.5 --cfg job") == 0
    shown = yaml.safe_load(capsys.readouterr().out)
    assert shown["shared"]["client.lr"] == 0.5
    assert len(shown["jobs"]) == 4
    assert shown["jobs"]["algo=fedpa,seed=1"]["algo.shrinkage"] == 0.01
