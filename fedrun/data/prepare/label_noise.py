"""Draw a share of the training labels anew, as data.label_noise asks."""

from dataclasses import replace

import numpy as np

from fedrun.config.schema import Data
from fedrun.data.examples import Examples
from fedrun.data.federated import FederatedData
from fedrun.errors import UsageError
from fedrun.support import seeds


def with_label_noise(data: FederatedData, config: Data, seed: int) -> FederatedData:
    """Give the chosen rows any class with equal chance, which may be the class that they had."""
    share, train = config.label_noise, data.train
    if data.task != "multiclass":
        raise UsageError(f"data.label_noise needs one class per row, and this data is {data.task}.")
    if not isinstance(train, Examples) or data.has_live_targets:
        raise UsageError(
            "data.label_noise needs the labels in memory, and a Dataset gives them with each "
            "batch. Change them in the Dataset, or give them as y_train."
        )
    rng = seeds.generator(seed, "label noise")
    if config.protect is True:  # An exact count would let one client's rows affect another's.
        rows = np.flatnonzero(rng.random(len(train)) < share)
    else:
        rows = rng.permutation(len(train))[: round(share * len(train))]
    y = train.y.copy()
    y[rows] = rng.integers(len(data.labels or ()), size=y[rows].shape)
    return data.with_splits(data.loaded_splits | {"train": replace(train, y=y)})
