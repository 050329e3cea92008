"""The sweep and the sbatch script of docs/scaling.md on a real SLURM, with a requeue, a time limit
and a killed job. Every run must end equal to an unbroken one. It takes about six minutes.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

from cluster import cluster, free_port, output, wait_until
from compare import ROOT, differences, metrics_of

# Rounds that wait, and so last long enough for a time limit whatever the machine's speed.
SLOW_MODEL = """\
import os, time, torch

class Slow(torch.nn.Linear):
    def __init__(self, outputs):
        super().__init__(64, outputs)

    def forward(self, x):
        if not self.training and "SLURM_JOB_ID" in os.environ:
            time.sleep(1)
        return super().forward(x.flatten(1))
"""
SMALL = "model=custom model._target_=slow.Slow device=cpu threads=1 algo.burn_in_rounds=5"
SWEEP_ROUNDS, SCRIPT_ROUNDS = 80, 20


def documented(containing: str) -> str:
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/scaling.md").read_text(), re.DOTALL)
    return next(block for block in blocks if containing in block)


def changed(text: str, changes: dict[str, str]) -> str:
    for old, new in changes.items():
        if old not in text:
            raise SystemExit(f"docs/scaling.md no longer has '{old}'.")
        text = text.replace(old, new)
    return text


def status_of(folder: Path) -> str:
    return json.loads((folder / "run.json").read_text())["status"]


def wait_for_round(folder: Path, round: int) -> None:
    path = folder / "metrics.jsonl"
    wait_until(lambda: path.exists() and path.read_text().count("\n") > round, f"{folder} trains")


def report(what: str, holds: object) -> bool:
    print(f"{'ok' if holds else 'FAILED':<8}{what}", flush=True)
    return bool(holds)


def check_sweep() -> list[bool]:
    """Four jobs of 80 s under a limit of a minute. One is also requeued, and one killed."""
    command = "fedrun" + documented("submitit_slurm").rpartition("fedrun")[2].replace("\\\n", "")
    no_gpu = {"gpus_per_node=1": "signal_delay_s=15", "timeout_min=600": "timeout_min=1"}
    settings = f"{SMALL} rounds={SWEEP_ROUNDS}"
    words = shlex.split(f"{changed(command, no_gpu)} hydra.launcher.mem_gb=1 {settings}")
    folders = [
        Path(f"outputs/cluster/algo={a},seed={s}") for a in ("fedavg", "fedpa") for s in (0, 1)
    ]

    sweep = subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    for folder in folders:
        wait_for_round(folder, 1)
    array = output("squeue", "--noheader", "--format=%F").split()[0]
    output("scancel", "--signal=KILL", f"{array}_0")
    output("scontrol", "requeue", f"{array}_1")
    printed = sweep.communicate(timeout=900)[0]
    Path("sweep.log").write_text(printed)
    logs = "".join(path.read_text() for path in Path("outputs/cluster").rglob("*_3_0_log.out"))
    results = [
        report("the killed job is failed", status_of(folders[0]) == "failed"),
        report("the sweep ends with status 1", sweep.returncode == 1),
        report("it waits for the other three", printed.count("\nfinished  ") == 3),
        report("a job met its time limit and was requeued", "this job is timed-out" in logs),
    ]

    subprocess.run(["fedrun", "resume", "outputs/cluster"], capture_output=True)
    unbroken = f"fedrun -m algo=fedavg,fedpa seed=0,1 name=unbroken {settings}"
    subprocess.run(unbroken.split(), capture_output=True, check=True)
    for folder in folders:
        differing = differences(Path("outputs/unbroken", folder.name), folder, SWEEP_ROUNDS)
        results.append(report(f"{folder.name} equals an unbroken run", not differing))
    return results


def check_script() -> list[bool]:
    """Two ranks under torchrun, requeued once and then killed and submitted again."""
    settings = f"{SMALL} rounds={SCRIPT_ROUNDS}"
    one_node = {
        "--nodes=2": "--nodes=1",
        "--nnodes 2": "--nnodes 1 --local-addr 127.0.0.1",
        " --gpus-per-node=4 --cpus-per-task=16": " --cpus-per-task=2",
        "--nproc-per-node gpu": "--nproc-per-node 2",
        ":29500": f":{free_port()}",
        "data=cifar100": settings,
    }
    Path("job.sh").write_text(changed(documented("#SBATCH"), one_node))
    folder, job = Path("outputs/big"), output("sbatch", "--parsable", "job.sh")
    wait_for_round(folder, 3)
    output("scontrol", "requeue", job)
    wait_until(lambda: status_of(folder) != "running", "the requeue has stopped the run")
    results = [report("a requeue saves the last round", status_of(folder) == "interrupted")]
    wait_for_round(folder, len(metrics_of(folder)) + 2)
    output("scancel", "--signal=KILL", job)
    wait_until(lambda: not output("squeue", "--noheader"), "the killed job has gone")
    output("sbatch", "--wait", "job.sh")

    unbroken = f"fedrun algo=fedpa workers=2 name=whole {settings}"
    subprocess.run(unbroken.split(), capture_output=True, check=True)
    differing = differences(Path("outputs/whole"), folder, SCRIPT_ROUNDS)
    return [*results, report("the script's run equals an unbroken one", not differing)]


def main() -> int:
    work = Path(tempfile.mkdtemp(prefix="fedrun-slurm-"))
    print(f"The logs are in {work}.", flush=True)
    (work / "slow.py").write_text(SLOW_MODEL)
    (work / "cluster").mkdir()
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with chdir(work), cluster(work / "cluster"):
        return 0 if all([*check_script(), *check_sweep()]) else 1


if __name__ == "__main__":
    sys.exit(main())
