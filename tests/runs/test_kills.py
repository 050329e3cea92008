"""Kill runs and sweeps at random moments. `make kills` runs all cases, with 300 kills in all."""

import math
import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from support import assert_same_run, exit_status, slow, small_cifar, start, uneven

USER_NET = "CIFAR model=custom model._target_=toys.conv_net client.batch_size=2"
USER_DATASET = " ".join(
    f"{group}=custom {group}._target_=toy_datasets.{name}"
    for group, name in {"data": "jittered", "model": "TwoHeads", "task": "two_losses"}.items()
)
PARTS = " ".join(
    f"{group}=custom {group}._target_=toy_parts.{name}"
    for group, name in {"compress": "TopK", "privacy": "Private", "participation": "Late"}.items()
)
CASES = [
    f"{USER_NET} algo=fedpa workers=2",  # dropout, augmentation and BatchNorm
    "-m algo=fedavg,scaffold,feddyn",
    f"{USER_NET} algo=fedsam",
    "algo=moon model=mlp model.width=8 workers=3",
    "algo=fedadam server.bias_correction=true client.optimizer=adamw model=mlp model.width=8",
    "data=custom data._target_=toys.tagged algo=fedpa",
    "algo=fedbn data.val_fraction=0.2 model=custom model._target_=toy_parts.normed",
    f"algo=scaffold {PARTS}",
    "-m algo=fedprox,fednova workers=2",
    "algo=ditto privacy=gaussian privacy.epsilon=8 compress=topk participation.dropout=0.3",
    "participation=fedbuff attack=alie aggregate=krum compress=qsgd workers=2",
    "-m algo=fedyogi,fedadagrad seed=0,1 client.schedule=cosine",
    "-m algo=ifca,gossip,fedexp,pfedme participation.dropout=0.2 server.momentum=0",
    "-m algo=fedrep,heterofl model=mlp model.width=8 privacy=dpsgd privacy.epsilon=8",
    "aggregate=centered_clipping participation=power_of_choice algo=perfedavg workers=2",
    "-m algo=laplace,fedpa algo.sampler=sgld eval.samples=3",
    "-m algo=fedpa,scaffold seed=0,1 model=mlp model.width=8 engine.compile=true engine.jobs=2",
    "ntk.examples=2 model=mlp model.width=8",
    "-m algo=fedlc,fedntd,qfedavg,fedproto model=mlp model.width=8 client.nesterov=true",
    "-m algo=fedbabu,feddf model=mlp model.width=8 data.server_fraction=0.2 client.warmup_rounds=3",
    "-m CIFAR model=lr attack=backdoor aggregate=fltrust,multi_krum data.server_fraction=0.2",
    "algo=fedsa_lora model=custom model._target_=toy_parts.WithLora data.val_fraction=0.2",
    f"{USER_DATASET} algo=fedpa engine.loaders=0",  # random transforms, and the user's own loss
    "data=custom data._target_=toy_datasets.mask_arrays task=segmentation model=unet model.depth=1",
    "data=custom data._target_=toy_datasets.survival_arrays task=survival",
]
TOTAL = int(os.environ.get("FEDRUN_TEST_KILLS", 0))
KILLS = math.ceil(TOTAL / len(CASES)) or 3
SIGNALS = [signal.SIGKILL] * 7 + [signal.SIGTERM, signal.SIGINT, signal.SIGHUP]


def rounds_logged(folder):
    return sum(path.read_text().count("\n") for path in Path(folder).rglob("metrics.jsonl"))


def kill_at_random(process, folder, rng):
    """Signal the process within its next few rounds or, one time in five, while it starts."""
    if rng.random() < 0.2:
        time.sleep(rng.uniform(0, 0.4))
    else:
        goal = rounds_logged(folder) + rng.integers(1, 6)
        while rounds_logged(folder) < goal and process.is_alive():
            time.sleep(0.002)
        time.sleep(rng.uniform(0, 0.01))
    if process.is_alive():
        os.kill(process.pid, SIGNALS[rng.integers(len(SIGNALS))])
    return exit_status(process)


@pytest.mark.parametrize(
    ("case", "device"),
    [
        *((case, "cpu") for case in (CASES[1:] if TOTAL else CASES[1:2])),
        slow(CASES[0], "cpu"),
        pytest.param(CASES[2], "cuda", marks=[pytest.mark.cuda, pytest.mark.slow]),
    ],
)
def test_random_kills_change_no_bit(case, device):
    rng, rounds = np.random.default_rng(CASES.index(case)), 3 * KILLS + 12
    data = small_cifar() if "CIFAR" in case else "" if "data=" in case else uneven()
    line = (
        f"{data} server.momentum=0.5 {case.replace('CIFAR', '')} device={device} cohort=4 "
        f"algo.burn_in_rounds={rounds // 2} checkpoint.every=2 rounds={rounds}"
    )
    assert exit_status(start(f"{line} name=unbroken")) == 0

    kills, names = 0, ["killed0"]
    while kills < KILLS:
        folder = Path("outputs", names[-1])
        can_resume = any((folder / name).exists() for name in ("run.json", "sweep.json"))
        command = (
            f"resume {folder}"
            if can_resume and rng.random() < 0.5
            else f"{line} name={folder.name}"
        )
        status = kill_at_random(start(command), folder, rng)
        assert status <= 0 or status > 128, Path("stderr.txt").read_text()
        if status == 0:  # The run finished first, so the next kills need another run.
            names.append(f"killed{len(names)}")
        kills += status != 0
    assert exit_status(start(f"{line} name={names[-1]}")) == 0

    for model in Path("outputs/unbroken").rglob("model.pt"):
        for name in names:
            assert_same_run(model.parent, Path("outputs", name, *model.parent.parts[2:]))
