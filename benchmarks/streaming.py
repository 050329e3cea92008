"""Peak memory and a round's time for a Dataset of 8 GB that is made on the fly, beside one that is
ten times smaller. A round has the same number of steps in both. Each runs three times, in turn.
"""

import multiprocessing
import resource
import tempfile
from contextlib import chdir
from statistics import median

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset

SHAPE, ROWS = (3, 128, 128), 40_700


class Noise(Dataset):
    def __init__(self, rows: int) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        generator = torch.Generator().manual_seed(index)
        return torch.rand(SHAPE, generator=generator) + index % 2, index % 2


def measure(rows: int) -> tuple[float, float]:
    import fedrun
    from fedrun.support import console

    model = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.ReLU(), nn.Flatten(), nn.Linear(8192, 2))
    settings = {"data": {"train": Noise(rows), "test": Noise(500)}, "model": model, "rounds": 10}
    client = {"lr": 0.001, "epochs": 1, "steps_per_epoch": 10}
    with tempfile.TemporaryDirectory() as folder, chdir(folder), console.quiet():
        metrics = fedrun.run(settings | {"client": client, "engine.loaders": 0}).metrics
    seconds = median(row["time/train_s"] for row in metrics[1:])
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        pairs = [[pool.apply(measure, (rows,)) for rows in (ROWS // 10, ROWS)] for _ in range(3)]
    small, large = np.median(pairs, axis=0)
    print("8 GB / 0.8 GB")
    print(f"a round: {large[0]:.2f} s / {small[0]:.2f} s = {large[0] / small[0]:.2f}")
    print(f"peak memory: {large[1]:,.0f} MB / {small[1]:,.0f} MB = {large[1] / small[1]:.2f}")


if __name__ == "__main__":
    main()
