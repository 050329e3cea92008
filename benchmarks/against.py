"""Compare the seconds per round of the working tree with those of a commit.

A machine's speed drifts by more than most changes do. So both runs are alive at once, and take
turns of a few rounds while the other is suspended. The ratio is the median over pairs of turns.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import median, quantiles

import psutil
from measuring import HERE, unpack
from workloads import WORKLOADS, overrides


class Run:
    def __init__(self, source: Path, workload: str, folder: Path) -> None:
        settings = [*overrides(workload), "rounds=1000000", "checkpoint.every=1000000"]
        self._metrics = folder / "metrics.jsonl"
        self._errors = folder.with_suffix(".log").open("w+")
        self._process = psutil.Popen(
            [sys.executable, "-m", "fedrun", *settings, f"hydra.run.dir={folder}"],
            cwd=HERE,
            env=os.environ | {"PYTHONPATH": str(source)},
            stdout=subprocess.DEVNULL,
            stderr=self._errors,
        )
        self.turn()  # starts up and warms up

    def turn(self) -> float:
        """Run for a second or more. Return the median time of the rounds that were not paused."""
        first = len(self._lines()) + 1
        for process in self._family():
            process.resume()
        time.sleep(1)
        while len(lines := self._lines()) <= first:
            if self._process.poll() is not None:
                self._errors.seek(0)
                raise SystemExit(f"{' '.join(self._process.args)} failed:\n{self._errors.read()}")
            time.sleep(0.05)
        for process in self._family():
            process.suspend()
        return median(json.loads(line)["time/train_s"] for line in lines[first:])

    def close(self) -> None:
        for process in self._family():
            process.kill()
        self._process.wait()
        self._errors.close()

    def _family(self) -> list[psutil.Process]:
        if self._process.poll() is not None:
            return []
        return [self._process, *self._process.children(recursive=True)]

    def _lines(self) -> list[str]:
        return self._metrics.read_text().split("\n")[:-1] if self._metrics.exists() else []


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}; else all")
    parser.add_argument("--turns", type=int, default=12)
    options = parser.parse_args()
    print(
        f"| workload | {options.commit} | working tree | ratio | its quartiles |\n{'| --- ' * 5}|"
    )
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        unpack(options.commit, work)
        for name in options.workloads or WORKLOADS:
            with (
                closing(Run(work, name, work / f"old-{name}")) as old,
                closing(Run(HERE.parent, name, work / f"new-{name}")) as new,
            ):
                pairs = [(old.turn(), new.turn()) for _ in range(options.turns)]
            before, after = map(median, zip(*pairs, strict=True))
            low, ratio, high = quantiles([new_time / old_time for old_time, new_time in pairs])
            seconds = f"{before:.3g} s | {after:.3g} s"
            print(f"| `{name}` | {seconds} | {ratio:.3f} | {low:.2f} to {high:.2f} |", flush=True)


if __name__ == "__main__":
    main()
