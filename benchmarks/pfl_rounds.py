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
import own_code
import torch
import torch.nn.functional as F
import torchvision
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data import FederatedDataset, get_user_sampler
from pfl.data.dataset import Dataset
from pfl.data.pytorch import PyTorchDataDataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel
from torch import nn
from torchvision.models.resnet import BasicBlock
from workloads import LEARNING_RATE, MINILM, WORKLOADS, Workload, arrays, datasets

DEVICE = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"


def resnet56(outputs: int) -> nn.Module:
    width = 16
    layers = [nn.Conv2d(3, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU(True)]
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


def mlp(outputs: int) -> nn.Module:
    hidden = [nn.Linear(784, 200), nn.ReLU(True), nn.Linear(200, 200), nn.ReLU(True)]
    return nn.Sequential(*hidden, nn.Linear(200, outputs))


def lenet(outputs: int) -> nn.Module:
    first = [nn.Conv2d(1, 6, 5), nn.ReLU(True), nn.MaxPool2d(2)]
    second = [nn.Conv2d(6, 16, 5), nn.ReLU(True), nn.MaxPool2d(2), nn.Flatten()]
    dense = [nn.Linear(256, 120), nn.ReLU(True), nn.Linear(120, 84), nn.ReLU(True)]
    return nn.Sequential(*first, *second, *dense, nn.Linear(84, outputs))


class Characters(nn.Module):
    def __init__(self, tokens: int) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(tokens, 8), nn.Linear(256, tokens)
        self.lstm = nn.LSTM(8, 256, 2, batch_first=True)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.lstm(self.embedding(x.long()))[0]).flatten(0, 1)


class Lora(nn.Module):
    """MiniLM with LoRA. Dropout is off, as in fedrun."""

    def __init__(self, outputs: int) -> None:
        import peft
        import transformers

        super().__init__()
        base = transformers.AutoModelForSequenceClassification.from_pretrained(
            MINILM, num_labels=outputs, hidden_dropout_prob=0, attention_probs_dropout_prob=0
        )
        self.model = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", r=8))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=x.long()).logits


def tokenized(texts: list[str]) -> list[list[int]]:
    import transformers

    return transformers.AutoTokenizer.from_pretrained(MINILM)(texts).input_ids


class Network(nn.Module):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.multilabel = workload.multilabel
        self.layers = {
            "own_code.Mlp": lambda _: own_code.Mlp(),
            "own_code.Thin": lambda _: own_code.Thin(),
            "own_code.Wide": lambda _: own_code.Wide(),
            "lr": partial(nn.Linear, workload.shape[0]),
            "mlp": mlp,
            "lenet": lenet,
            "lstm": Characters,
            "pretrained": Lora,
            "cnn": cnn,
            "resnet56": resnet56,
            "resnet18": lambda outputs: torchvision.models.resnet18(
                num_classes=outputs, norm_layer=partial(nn.GroupNorm, 2)
            ),
        }[workload.model](workload.outputs)

    def loss(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        x, y = x.to(DEVICE), y.to(DEVICE)  # A Dataset's batches arrive on the CPU.
        if self.multilabel:
            return F.binary_cross_entropy_with_logits(self.layers(x), y)
        return F.cross_entropy(self.layers(x), y.long().flatten())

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


def client_data(name: str) -> list:
    workload = WORKLOADS[name]
    if workload.has_dataset:
        clients = datasets(name)["train"].items()
        return [PyTorchDataDataset(items, user, shuffle=True) for user, items in clients]
    data = arrays(name)
    # Dense, because pfl's data sets are sliced tensors. They are made once, outside the timing.
    x = data["x_train"].toarray() if workload.multilabel else data["x_train"]
    x = tokenized(x) if workload.model == "pretrained" else x
    columns = (
        torch.tensor(a, device=DEVICE).split(workload.examples) for a in (x, data["y_train"])
    )
    return [Dataset(rows, user_id=user) for user, rows in enumerate(zip(*columns, strict=True))]


def main(name: str, result: str) -> None:
    workload, users = WORKLOADS[name], client_data(name)
    torch.backends.cudnn.allow_tf32 = False
    sampler = get_user_sampler("minimize_reuse", list(range(len(users))))
    federated = FederatedDataset(users.__getitem__, sampler)

    network, stopwatch = Network(workload), Stopwatch()
    local = partial(torch.optim.SGD, momentum=workload.momentum)
    local = partial(torch.optim.AdamW, weight_decay=0) if workload.model == "pretrained" else local
    FederatedAveraging().run(
        # pfl evaluates in its first round only, which is the warm-up.
        NNAlgorithmParams(workload.rounds + 1, 10**6, workload.cohort, val_cohort_size=None),
        SimulatedBackend(federated, val_data=None),
        PyTorchModel(network, local, torch.optim.SGD(network.parameters(), lr=1.0)),
        NNTrainHyperParams(
            local_num_epochs=workload.epochs,
            local_learning_rate=LEARNING_RATE,
            local_batch_size=workload.batch,
        ),
        NNEvalHyperParams(local_batch_size=None),
        callbacks=[stopwatch],
        send_metrics_to_platform=False,
    )
    if os.environ.get("RANK", "0") == "0":
        Path(result).write_text(json.dumps(np.diff(stopwatch.ends).tolist()))
    if torch.distributed.is_initialized():  # Otherwise gloo's threads may abort the exit.
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
