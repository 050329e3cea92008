"""A SLURM cluster of one node on loopback, in a folder of its own.

It needs root, and Debian's slurmctld, slurmd, slurm-client and munge.
"""

import os
import shutil
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

_CONFIG = """\
ClusterName=check
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2,batch_sched_delay=0
MpiDefault=none
ReturnToService=2
KillWait=10
NodeName={host} NodeAddr=127.0.0.1 CPUs=4 RealMemory=8000
PartitionName=all Nodes={host} Default=YES
"""
# submitit asks sacct for its jobs' states. The real one needs a database, so squeue answers.
_SACCT = """\
#!/bin/sh
echo 'JobID|State|NodeList'
squeue --noheader --array --states=all --format='%i|%T|%N'
"""


@contextmanager
def cluster(folder: Path) -> Iterator[None]:
    """Run the cluster inside the `with` block, and point this process's environment at it."""
    for program in ("slurmctld", "slurmd", "sbatch", "munged"):
        if not shutil.which(program):
            raise SystemExit(f"{program} is missing. {__doc__}")
    host = socket.gethostname().partition(".")[0]
    ports = [free_port(), free_port()]
    (folder / "slurm.conf").write_text(_CONFIG.format(host=host, ports=ports, folder=folder))
    (folder / "munge.key").write_bytes(os.urandom(64))
    (folder / "munge.key").chmod(0o400)
    (folder / "sacct").write_text(_SACCT)
    (folder / "sacct").chmod(0o755)
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    os.environ["PATH"] = f"{folder}{os.pathsep}{os.environ['PATH']}"

    files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
    munged = ["munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files]
    with ExitStack() as stack:
        log = stack.enter_context((folder / "daemons.log").open("w"))
        for command in (munged, ["slurmctld", "-D"], ["slurmd", "-D", "-N", host]):
            daemon = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            stack.callback(daemon.terminate)
            wait_until((folder / "munge.socket").exists, "munged has started")
        stack.callback(wait_until, lambda: not output("squeue", "--noheader"), "no job is left")
        stack.callback(output, "scancel", "--partition=all")
        wait_until(lambda: "idle" in output("sinfo"), f"the node is idle; see {log.name}", 60)
        yield


def output(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def wait_until(holds: Callable[[], object], what: str, seconds: float = 400) -> None:
    deadline = time.monotonic() + seconds
    while not holds():
        if time.monotonic() > deadline:
            raise SystemExit(f"Gave up waiting until {what}.")
        time.sleep(0.2)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
