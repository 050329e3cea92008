"""Networks in the NTK parametrisation, and a figure of the forecast's error against their width.

Run `python wide.py FOLDER FIGURE` on a sweep over these networks and `model.width`.
"""

import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import nn

import fedrun


class ReLU(nn.Module):
    """Two layers of N(0, 1) weights. The output is divided by the root of the head's inputs."""

    def __init__(self, input_shape, outputs, width):
        super().__init__()
        self.hidden = nn.Parameter(torch.randn(width, int(np.prod(input_shape))))
        self.head = nn.Parameter(torch.randn(outputs, width))

    def forward(self, x):
        features = self.features(x)
        return F.linear(features, self.head) / features.shape[1] ** 0.5

    def features(self, x):
        return F.linear(x.flatten(1), self.hidden).relu()  # The rows have norm 1 already.


class Tanh(ReLU):
    def features(self, x):
        return F.linear(x.flatten(1), self.hidden).tanh()


class Convolutional(ReLU):
    """`width` filters of 4×4 pixels, at nine places in an 8×8 image."""

    def __init__(self, input_shape, outputs, width):
        super().__init__((16,), outputs, width)
        self.head = nn.Parameter(torch.randn(outputs, 9 * width))

    def features(self, x):
        filters = self.hidden.view(-1, 1, 4, 4)
        images = 2 * x.view(-1, 1, 8, 8)  # A patch is a quarter of the image, and gets norm 1.
        return F.conv2d(images, filters, stride=2).relu().flatten(1)


def plot(folder, path):
    misses = defaultdict(lambda: defaultdict(list))
    for record in sorted(Path(folder).glob("*/run.json")):
        run = fedrun.load(record.parent)
        worst = max(row["ntk/forecast_miss"] for row in run.metrics)
        misses[run.settings["model._target_"]][run.settings["model.width"]].append(worst)
    figure = Figure(figsize=(5.2, 3.6), layout="constrained")
    axes = figure.add_subplot(xscale="log", yscale="log", xlabel="width")
    axes.set_ylabel("the forecast's largest miss")
    names = {"wide.ReLU": "ReLU", "wide.Tanh": "tanh", "wide.Convolutional": "convolution, ReLU"}
    for target, name in names.items():
        widths = sorted(misses[target])
        by_seed = np.array([misses[target][width] for width in widths])
        means, stds = by_seed.mean(1), by_seed.std(1, ddof=1)
        axes.errorbar(widths, means, stds, marker="o", capsize=3, label=name)
        slope = np.polyfit(np.log(widths), np.log(means), 1)[0]
        print(f"{name}: {means.round(4)} ± {stds.round(4)}, slope {slope:.2f}")
    axes.set_xticks(widths, [f"{width:,}" for width in widths])
    axes.legend()
    figure.savefig(path, dpi=200)


if __name__ == "__main__":
    plot(*sys.argv[1:])
