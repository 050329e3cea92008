"""The workloads. Both simulators get the same data; fedrun reads it as `data=custom`."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse


@dataclass(frozen=True)
class Workload:
    model: str  # the name of a built-in model, or a class in own_code.py
    shape: tuple[int, ...]
    outputs: int
    cohort: int
    examples: int  # per client
    epochs: int
    batch: int
    momentum: float
    rounds: int  # timed in each launch, after one to warm up
    multilabel: bool = False
    settings: tuple[str, ...] = ()
    has_dataset: bool = False  # If false, the data is arrays.


MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_NEXT_TOKEN = ("data.task=next_token", "data.padding=null", "client.optimizer=sgd")
_LORA = (
    f"model.source={MINILM}",
    "model.tune=lora",
    "model.rank=8",
    "data.max_length=32",
    "model.pooling=classifier",
)

WORKLOADS = {
    "own_mlp": Workload("own_code.Mlp", (784,), 10, 10, 600, 1, 10, 0.0, 6),
    "own_thin": Workload("own_code.Thin", (3, 32, 32), 10, 10, 320, 1, 32, 0.9, 6),
    "own_wide": Workload("own_code.Wide", (3, 32, 32), 10, 10, 200, 1, 10, 0.0, 3),
    "own_dataset": Workload(
        "own_code.Thin", (3, 32, 32), 10, 10, 320, 1, 32, 0.9, 4, has_dataset=True
    ),
    "mlp": Workload("mlp", (784,), 10, 10, 600, 1, 10, 0.0, 6, settings=("model.width=200",)),
    "lr_dense": Workload("lr", (784,), 10, 100, 60, 5, 10, 0.0, 6),
    "lr_tags": Workload("lr", (10_000,), 500, 10, 300, 5, 100, 0.9, 3, multilabel=True),
    "resnet18": Workload("resnet18", (3, 24, 24), 100, 4, 100, 2, 20, 0.9, 3),
    "cnn": Workload("cnn", (3, 32, 32), 10, 20, 50, 1, 10, 0.0, 3),
    "resnet56": Workload("resnet56", (3, 32, 32), 10, 2, 256, 1, 64, 0.0, 3),
    "lenet": Workload("lenet", (1, 28, 28), 10, 10, 640, 1, 64, 0.9, 4),
    "lstm": Workload("lstm", (80,), 90, 4, 50, 1, 10, 0.0, 3, settings=_NEXT_TOKEN),
    "lora": Workload("pretrained", (32,), 4, 8, 16, 1, 4, 0.0, 3, settings=_LORA),
}
LEARNING_RATE = 0.01


def arrays(workload: str, cohorts: int = 2) -> dict:
    """Return random data for `cohorts` times as many clients as a round has."""
    spec = WORKLOADS[workload]
    rng = np.random.default_rng(0)
    rows = cohorts * spec.cohort * spec.examples
    client = np.arange(rows) // spec.examples
    if spec.model == "lstm":
        ids = rng.integers(spec.outputs, size=(rows, spec.shape[0] + 1))
        return {"x_train": ids[:, :-1], "y_train": ids[:, 1:], "client_train": client}
    if spec.model == "pretrained":  # Each word is one token, and the tokenizer adds two.
        words = rng.choice(["light", "mass", "wave", "field", "spin"], (rows, spec.shape[0] - 2))
        texts = list(map(" ".join, words))
        return {"x_train": texts, "y_train": np.arange(rows) % spec.outputs, "client_train": client}
    if not spec.multilabel:
        x = rng.normal(size=(rows, *spec.shape)).astype(np.float32)
        return {"x_train": x, "y_train": np.arange(rows) % spec.outputs, "client_train": client}

    zipf = 1 / np.arange(1, spec.shape[0] + 1)
    words = rng.choice(spec.shape[0], 20 * rows, p=zipf / zipf.sum())
    where = np.arange(20 * rows) // 20, words
    x = sparse.csr_array((np.full(20 * rows, 1 / 20, np.float32), where), (rows, spec.shape[0]))
    y = (rng.random((rows, spec.outputs)) < 3 / spec.outputs).astype(np.float32)
    return {"x_train": x, "y_train": y, "client_train": client}


def datasets(workload: str) -> dict:
    """Return a Dataset of random images for each client of two cohorts."""
    from own_code import Augmented

    spec, rng = WORKLOADS[workload], np.random.default_rng(0)
    channels, height, width = spec.shape
    images = rng.integers(256, size=(2 * spec.cohort, spec.examples, height, width, channels))
    labels = np.arange(spec.examples) % spec.outputs
    return {"train": {str(i): Augmented(x.astype(np.uint8), labels) for i, x in enumerate(images)}}


def overrides(workload: str) -> list[str]:
    """Return fedrun's settings for a workload. With no test split there is no evaluation."""
    spec = WORKLOADS[workload]
    is_own = "." in spec.model
    model = ["model=custom", f"model._target_={spec.model}"] if is_own else [f"model={spec.model}"]
    return [
        "data=custom",
        f"data._target_=workloads.{'datasets' if spec.has_dataset else 'arrays'}",
        f"+data.workload={workload}",
        "data.test_fraction=0",
        *model,
        f"cohort={spec.cohort}",
        f"client.lr={LEARNING_RATE}",
        f"client.momentum={spec.momentum}",
        f"client.epochs={spec.epochs}",
        f"client.batch_size={spec.batch}",
        *spec.settings,
    ]
