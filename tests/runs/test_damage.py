"""A run can be restored after any one file is damaged, and it never predicts from that file."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers
from support import assert_close, assert_same_run, cli, record_of, refused, speeches, uneven
from tokenizers import Tokenizer, models, pre_tokenizers

from fedrun.runs import checkpoint

RUN = Path("outputs/run")


@pytest.fixture(autouse=True)
def no_pictures(monkeypatch):
    monkeypatch.setattr("fedrun.runs.recorder.Recorder.picture", lambda *_: None)
    monkeypatch.setattr("fedrun.analysis.figures.plot_partition", lambda *_: None)
    monkeypatch.setattr("fedrun.analysis.figures.plot_test_results", lambda *_: {})


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def stored_clients(folder):
    stored, damaged = checkpoint.load(Path(folder))
    assert not damaged
    return stored.state["round"], stored.state["clients"]


def test_each_file_in_turn_is_damaged_and_restored(capsys, monkeypatch):
    # With one file per client, a client that is not drawn keeps its file for several checkpoints.
    monkeypatch.setattr(checkpoint, "_FILE_BYTES", 1)
    line = f"{uneven(sizes=(23, 9, 16))} algo=ditto cohort=1 data.val_fraction=0.2 client.epochs=1"
    assert cli(f"{line} checkpoint.every=1 rounds=5 device=cpu name=run") == 0
    shutil.copytree(RUN, "whole")

    def predictions():
        capsys.readouterr()
        status = cli(f"predict {RUN} data.npz --client 0") or cli(f"predict {RUN} data.npz --best")
        return status, capsys.readouterr()

    expected = predictions()[1].out
    paths = [*sorted(RUN.rglob("*.pt")), RUN / "preparation.json", RUN / "code.json"]
    assert len(paths) >= 10 and RUN / "best.pt" in paths
    deleted = [RUN / "checkpoint.pt", RUN / "best.pt", RUN / "config.yaml", paths[3]]
    for damage, path in [*((cut, path) for path in paths), *((Path.unlink, p) for p in deleted)]:
        shutil.rmtree(RUN)
        shutil.copytree("whole", RUN)
        damage(path)
        status, output = predictions()
        assert output.out == expected if status == 0 else "Resume the run" in output.err, path

        assert cli(f"resume {RUN}") == 0
        assert "already finished" not in capsys.readouterr().out, path
        assert_same_run(RUN, "whole")
        assert_close(stored_clients(RUN), stored_clients("whole"))
        assert predictions()[1].out == expected
        assert cli(f"resume {RUN}") == 0 and "already finished" in capsys.readouterr().out


def test_a_run_with_one_checkpoint_survives_its_loss_and_deleted_ones_are_left_alone(capsys):
    assert cli(f"{uneven()} rounds=0 name=run") == 0
    cut(RUN / "checkpoint.pt")
    assert cli(f"resume {RUN} rounds=1") == 0
    for path in RUN.glob("checkpoint*"):
        path.unlink()
    capsys.readouterr()
    assert cli(f"resume {RUN}") == 0 and "already finished" in capsys.readouterr().out


def test_a_diverged_run_gets_its_model_back(capsys):
    assert cli("data=least_squares client.lr=1e30 rounds=5 name=run") == 3
    model = torch.load(RUN / "model.pt")
    cut(RUN / "model.pt")
    assert cli(f"resume {RUN}") == 3
    assert_close(torch.load(RUN / "model.pt"), model)


def test_a_damaged_copy_of_the_users_code_does_not_let_other_code_in(capsys):
    Path("mine2.py").write_text("import fedrun\nclass Mine(fedrun.Algorithm): ...\n")
    assert cli(f"{uneven()} algo=custom algo._target_=mine2.Mine rounds=1 name=run") == 0
    cut(RUN / "code.json")
    assert cli(f"resume {RUN}") == 0
    cut(RUN / "code.json")
    Path("mine2.py").write_text("import fedrun\nclass Mine(fedrun.Algorithm): changed = True\n")
    assert "other code of yours" in refused(f"resume {RUN} rounds=2", capsys)


def test_an_adapter_is_written_again(capsys):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.GPT2Config(vocab_size=9, bos_token_id=1, eos_token_id=1, **sizes)
    transformers.GPT2LMHeadModel(config).save_pretrained("gpt")
    words = Tokenizer(models.WordLevel({"<unk>": 0, "<end>": 1, "to": 2, "be": 3}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.TokenizersBackend(tokenizer_object=words, eos_token="<end>").save_pretrained("gpt")
    line = f"data=text data.path={speeches()} data.task=next_token data.max_length=8"
    line += " model=pretrained model.source=gpt partition.clients=1 client.epochs=1"
    assert cli(f"{line} rounds=1 name=run") == 0
    weights = RUN / "adapter/adapter_model.safetensors"
    expected = weights.read_bytes()
    for damage in (lambda: cut(weights), lambda: shutil.rmtree(weights.parent)):
        damage()
        assert cli(f"resume {RUN}") == 0
        assert weights.read_bytes() == expected
    assert "adapter_config.json" in record_of(RUN)["adapter"]
    capsys.readouterr()
    assert cli(f"resume {RUN}") == 0 and "already finished" in capsys.readouterr().out
