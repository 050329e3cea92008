"""Check that a run is the one that FL-NTK's theorem describes."""

import torch
from torch import Tensor

from fedrun.config import values
from fedrun.config.schema import MAX_KERNEL_ROWS, Settings
from fedrun.config.setting import format_value
from fedrun.data.federated import FederatedData
from fedrun.errors import UsageError

MAX_BYTES = 4e9
HINT = "Or set ntk.kernel=empirical, or train without the diagnostics with ntk.enabled=false."
_ASSUMED_SETTINGS = {
    "algo.name": "fedavg",
    "model.name": "two_layer",
    "start_from": None,
    "task.name": "auto",
    "participation.name": "uniform",
    "compress.name": "none",
    "attack.name": "none",
    "privacy.name": "none",
    "aggregate.name": "mean",
    "client.optimizer": "sgd",
    "client.momentum": 0,
    "client.weight_decay": 0,
    "client.steps_per_epoch": None,
    "client.batch_size": "full",
    "client.reduction": "sum",
    "client.clip_norm": None,
    "client.schedule": "constant",
    "client.warmup_rounds": 0,
    "server.optimizer": "sgd",
    "server.momentum": 0,
    "server.weighting": "uniform",
}


def load_examples(settings: Settings, data: FederatedData) -> tuple[Tensor, Tensor]:
    """Check that the theorem applies, and return the training inputs and targets in float64."""
    actual = values.flat(settings)
    fixes = []
    for key, value in _ASSUMED_SETTINGS.items():
        if actual[key] != value:
            fixes.append(f"{key.removesuffix('.name')}={format_value(value)}")
    if settings.cohort != "all" and settings.cohort < len(data.sizes):
        fixes.append("cohort=all")
    if data.task != "regression" or data.outputs != 1:
        fixes.append("data.binary=true")
    if data.is_sparse or data.images is not None:
        fixes.append("data.unit_norm=true")
    if fixes:
        advice = f"Set {' '.join(fixes)}. {HINT}"
        raise UsageError(f"These settings lie outside FL-NTK's theory. {advice}")
    rows = len(data.train)
    memory = rows * settings.model.width * (settings.client.epochs + 40)
    if rows > MAX_KERNEL_ROWS or memory > MAX_BYTES:
        cause = f"{rows:,} rows at width {settings.model.width:,} are too many for the kernel"
        advice = f"Lower data.train_size or model.width. {HINT}"
        raise UsageError(f"{cause} (at most {MAX_KERNEL_ROWS:,} rows, and 4 GB). {advice}")

    examples = data.examples_of(range(len(data.sizes)))
    x, y = torch.tensor(examples.x).flatten(1).double(), torch.tensor(examples.y[:, 0]).double()
    assert data.indices is not None
    source_rows = data.source_rows["train"][data.indices]
    norms = x.norm(dim=1)
    worst = (norms - 1).abs().argmax()
    if abs(norms[worst] - 1) > 1e-5:
        example = f"row {source_rows[worst]} has norm {norms[worst]:.3g}"
        advice = f"Set data.unit_norm=true. {HINT}"
        raise UsageError(f"FL-NTK assumes rows of norm 1, and {example}. {advice}")
    cosines = (x @ x.T / norms / norms[:, None]).triu(1)
    if cosines.max() > 1 - 1e-12:
        i, j = sorted(source_rows[list(divmod(int(cosines.argmax()), rows))])
        cause = f"Rows {i} and {j} (counting from 0) are duplicates once scaled"
        raise UsageError(f"{cause}, so λ = 0 and the theorem says nothing. Remove one. {HINT}")
    return x, y
