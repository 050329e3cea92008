"""What the tests share: ways to run fedrun, and small data."""

import csv
import io
import json
import multiprocessing
import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import simulated_gpu
import torch
from PIL import Image

from fedrun import Cohort
from fedrun.cli import main
from fedrun.config.compose import Composer
from fedrun.data.load import load_data
from fedrun.engine.loop import run_rounds
from fedrun.engine.machine import hardware
from fedrun.engine.machine.ranks import Ranks
from fedrun.engine.setup.engine import start_engine
from fedrun.engine.setup.experiment import Experiment

TESTS = Path(__file__).parent
ROOT = TESTS.parent
EXAMPLES = ROOT / "examples"


# What some built-in parts cannot run without.
HIDDEN_LAYERS = {"model": "mlp", "model.width": 32}
NEEDED = dict.fromkeys(["fedrep", "fedbabu", "fedproto", "heterofl"], HIDDEN_LAYERS) | {
    "fedsa_lora": {"model": "custom", "model._target_": "toy_parts.WithLora"},
    "gaussian": {"privacy.noise": 0.05},
    "dpsgd": {"privacy.noise": 0.5},
}
NEED_CLASSES = ("fedlc", "fedntd", "fedproto", "feddf")
# privacy=gaussian refuses these algorithms, whose server would learn more than a noisy mean.
NOT_FOR_PRIVATE_CLIENTS = [
    *("scaffold", "fednova", "fedexp", "qfedavg", "fedep", "fedsep", "fedproto"),
    *("ifca", "heterofl", "feddf", "gossip", "laplace"),
]


def typed(settings):
    return " ".join(f"{key}={value}" for key, value in settings.items())


def slow(*values):
    """A case of a parametrized test that is left to `make slow`."""
    return pytest.param(*values, marks=pytest.mark.slow)


def every_third(parts):
    """Leave two of three parts to `make slow`."""
    return [slow(part) if number % 3 else part for number, part in enumerate(parts)]


def settings_of(line):
    """Tests run on the CPU unless they say otherwise."""
    return Composer(str(EXAMPLES / "configs")).run(["device=cpu", *line.split()]).settings


def data_of(line):
    return load_data(settings_of(line))


@contextmanager
def engine_of(line):
    experiment = Experiment(settings_of(line))
    with start_engine(
        experiment, hardware.find_resources(experiment.settings), Ranks(), None
    ) as engine:
        yield experiment, engine


def simulate(line):
    """The real round loop, without a folder."""
    with engine_of(line) as (experiment, engine):
        states, metrics = zip(*run_rounds(experiment, engine), strict=True)
        return SimpleNamespace(
            model=experiment.network.state_dict(states[-1].model_weights, states[-1].buffers),
            states=states,
            metrics=metrics,
            experiment=experiment,
            path=engine.placement["path"],
        )


def first_round(experiment, engine, ids, **cohort):
    """Run the first round on these clients. `mean` is what the server's step was given."""
    algorithm, drawn = (
        experiment.algorithm,
        experiment.sampler.accept(engine.state, Cohort(ids, **cohort)),
    )
    with patch.object(algorithm, "server_gradient", wraps=algorithm.server_gradient) as step:
        state, _ = engine.runner.run(engine.state, drawn)
    return SimpleNamespace(mean=dict(step.call_args.args[0]), buffers=state.buffers)


def cli(line):
    return main(line.split())


def refused(line, capsys):
    capsys.readouterr()
    assert cli(line) == 2
    message = capsys.readouterr().err
    assert "Traceback" not in message
    return message


def torchrun(ranks, line, module="fedrun"):
    launcher = f"-m torch.distributed.run --nproc-per-node={ranks} --rdzv-backend=c10d"
    where = "--rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
    command = [sys.executable, *f"{launcher} {where} -m -- {module} {line}".split()]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    return subprocess.Popen(
        command, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )


def start(line, **environment):
    """fedrun in a process of its own, forked from one that has imported torch already."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["support", "fedrun.runs.job", "sklearn.datasets"])
    process = context.Process(target=_child, args=(line, Path.cwd(), os.environ | environment))
    process.start()
    return process


def _child(line, folder, environment):
    os.chdir(folder)
    os.environ.update(environment)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may run under nohup.
    os.dup2(os.open("stderr.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    with simulated_gpu.as_in_the_parent_process():
        sys.exit(cli(line))


def exit_status(process):
    process.join(180)
    process.kill()
    return process.exitcode


def wait_for_round(folder, round):
    deadline, path = time.monotonic() + 180, Path(folder, "metrics.jsonl")
    while not path.exists() or path.read_text().count("\n") <= round:
        assert time.monotonic() < deadline, f"{folder} never reached round {round}"
        time.sleep(0.005)


def processes_in(folder):
    """The other live processes that work in this folder."""
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        try:
            command = (entry / "cmdline").read_text()
            # The server behind `start` names fedrun too, and stays in the first test's folder.
            is_ours = "fedrun" in command and "forkserver" not in command
            if is_ours and (entry / "cwd").resolve() == Path(folder).resolve():
                found.append(int(entry.name))
        except OSError:
            continue
    return [pid for pid in found if pid != os.getpid()]


def record_of(folder):
    return json.loads(Path(folder, "run.json").read_text())


def metrics_of(folder):
    rows = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [{k: v for k, v in row.items() if not k.startswith("time/")} for row in rows]


def model_of(folder):
    return torch.load(Path(folder, "model.pt"), weights_only=True)


def assert_close(a, b, tolerance=0.0):
    torch.testing.assert_close(a, b, rtol=0, atol=tolerance)


def assert_same_results(fast, plain, tolerance):
    """Two different runs must have the same weights, and the same losses and updates' sizes."""
    assert fast is not plain and fast.model
    assert_close(fast.model, plain.model, tolerance)
    compared = set()
    for fast_row, plain_row in zip(fast.metrics[1:], plain.metrics[1:], strict=True):
        assert fast_row.keys() == plain_row.keys()
        tags = [tag for tag in plain_row if tag.endswith("/loss") or tag.startswith("update/")]
        for tag in tags:
            assert fast_row[tag] == pytest.approx(plain_row[tag], abs=tolerance), tag
        compared.update(tags)
    assert {"train/loss", "update/norm", "update/drift"} <= compared


def assert_same_run(a, b, tolerance=0.0):
    assert_close(model_of(a), model_of(b), tolerance)
    assert metrics_of(a) == [pytest.approx(row, rel=0, abs=tolerance) for row in metrics_of(b)]


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("[!.]*") if path.is_file()}


def arrays(x, y, client=None, name="data.npz", **more):
    """Settings that train on exactly these rows."""
    ids = {} if client is None else {"client_train": client}
    np.savez(name, x_train=x, y_train=y, **ids, **more)
    return f"data=arrays data.path={Path(name).resolve()} data.test_fraction=0 cohort=all"


def uneven(sizes=(23, 9, 16, 1, 5), shape=(6,), classes=3):
    rng = np.random.default_rng(0)
    client = np.repeat(np.arange(len(sizes)), sizes)
    y = np.arange(len(client)) % classes
    x = rng.normal(size=(len(y), *shape)) + y.reshape(-1, *[1] * len(shape))
    return arrays(x, y, client, x_test=x[::2], y_test=y[::2])


def speeches():
    """A table of roles, texts and labels."""
    rng, words = np.random.default_rng(0), ["to", "be", "or", "not", "that", "is"]
    rows = [f"{'abc'[n % 3]},{' '.join(rng.choice(words, 1 + n % 5))},{n % 2}" for n in range(24)]
    Path("speeches.csv").write_text("\n".join(["role,text,label", *rows]))
    return Path("speeches.csv").resolve()


def png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "png")
    return file.getvalue()


def small_cifar(rows=40):
    """Random images in the Parquet layout of CIFAR-10."""
    Path("cifar").mkdir(exist_ok=True)
    rng = np.random.default_rng(0)
    for split, count in {"train": rows, "test": 10}.items():
        images = rng.integers(256, size=(count, 32, 32, 3), dtype=np.uint8)
        table = {
            "img": [{"bytes": png(i), "path": ""} for i in images],
            "label": np.arange(count) % 10,
        }
        pq.write_table(pa.table(table), f"cifar/{split}-0.parquet")
    return f"data=cifar10 data.path={Path('cifar').resolve()}"


def offered(line, capsys):
    """Return a refusal's message, and the settings of the command that it offers."""
    message, _, command = refused(line, capsys).partition("To go on:\n")
    assert command, message
    return message, " ".join(shlex.split(command)[1:])


def write_table(path, **columns):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with Path(path).open("w", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
    return f"data=table data.path={path}"
