"""One workload in pfl, with stock PyTorch layers: pfl_rounds.py WORKLOAD SECONDS.json

Under torchrun, pfl shares the cohort among the processes by itself.
"""

import json
import os
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import torchvision
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data import FederatedDataset, get_user_sampler
from pfl.data.dataset import Dataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel
from torch import nn
from torchvision.models.resnet import BasicBlock
from workloads import LEARNING_RATE, WORKLOADS, Workload, arrays


def resnet56(outputs: int) -> nn.Module:
    layers, width = (
        [nn.Conv2d(3, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU(True)],
        16,
    )
    for wider in [16] * 9 + [32] * 9 + [64] * 9:
        shortcut = nn.Sequential(nn.Conv2d(width, wider, 1, 2, bias=False), nn.BatchNorm2d(wider))
        layers.append(BasicBlock(width, wider, wider // width, shortcut if wider > width else None))
        width = wider
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, outputs))


def cnn(outputs: int) -> nn.Module:
    convolutions = [nn.Conv2d(3, 32, 3), nn.ReLU(True), nn.Conv2d(32, 64, 3), nn.ReLU(True)]
    pooling = [nn.MaxPool2d(2), nn.Dropout(0.25), nn.Flatten()]
    dense = [nn.Linear(64 * 14 * 14, 128), nn.ReLU(True), nn.Dropout(0.5), nn.Linear(128, outputs)]
    return nn.Sequential(*convolutions, *pooling, *dense)


class Network(nn.Module):
    def __init__(self, own: Workload) -> None:
        super().__init__()
        self.criterion = F.binary_cross_entropy_with_logits if own.multilabel else F.cross_entropy
        self.layers = {
            "lr": partial(nn.Linear, own.shape[0]),
            "cnn": cnn,
            "resnet56": resnet56,
            "resnet18": lambda outputs: torchvision.models.resnet18(
                num_classes=outputs, norm_layer=partial(nn.GroupNorm, 2)
            ),
        }[own.model](own.outputs)

    def loss(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return self.criterion(self.layers(x), y if y.ndim == 2 else y.long())

    @torch.no_grad()
    def metrics(self, x: torch.Tensor, y: torch.Tensor) -> dict:
        return {"loss": Weighted(self.loss(x, y).item(), 1)}


class Stopwatch(TrainingProcessCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.ends.append(time.perf_counter())
        return False, Metrics()


def main(workload: str, result: str) -> None:
    own, data = WORKLOADS[workload], arrays(workload)
    device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.allow_tf32 = False
    # Dense, because pfl's data sets are sliced tensors. They are made once, outside the timing.
    x = data["x_train"].toarray() if own.multilabel else data["x_train"]
    columns = (torch.tensor(a, device=device).split(own.examples) for a in (x, data["y_train"]))
    users = list(zip(*columns, strict=True))
    sampler = get_user_sampler("minimize_reuse", list(range(len(users))))
    federated = FederatedDataset(lambda user: Dataset(users[user], user_id=user), sampler)

    network, stopwatch = Network(own), Stopwatch()
    local = partial(torch.optim.SGD, momentum=own.momentum)
    FederatedAveraging().run(
        # pfl evaluates in its first round only, which is the warm-up.
        NNAlgorithmParams(own.rounds + 1, 10**6, own.cohort, val_cohort_size=None),
        SimulatedBackend(federated, val_data=None),
        PyTorchModel(network, local, torch.optim.SGD(network.parameters(), lr=1.0)),
        NNTrainHyperParams(
            local_num_epochs=own.epochs,
            local_learning_rate=LEARNING_RATE,
            local_batch_size=own.batch,
        ),
        NNEvalHyperParams(local_batch_size=None),
        callbacks=[stopwatch],
        send_metrics_to_platform=False,
    )
    if os.environ.get("RANK", "0") == "0":
        Path(result).write_text(json.dumps(np.diff(stopwatch.ends).tolist()))


if __name__ == "__main__":
    main(*sys.argv[1:])
