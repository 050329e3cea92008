"""Read each step's examples from a Dataset, in the order in which the steps need them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedrun.data.streaming.items import ItemBatch, Items, Request
from fedrun.data.streaming.loader import BatchLoader
from fedrun.engine.gradients.custom_loss import CustomLoss
from fedrun.engine.gradients.objective import BatchRows
from fedrun.engine.local.batches import Batches, ChunkWork, Relabel
from fedrun.engine.network.network import Network


@dataclass
class StreamedBatches(Batches):
    """Draws the same rows as `Batches`, and gives each batch its inputs and targets."""

    network: Network
    items: Items  # of all the chunk's clients, one client after another
    loader: BatchLoader
    targets: Tensor | None  # None if the items bring their targets
    relabel: Relabel | None
    count_examples: Callable[[Tensor], Tensor] | None  # `Task.sizes`, for the items' targets

    def epoch(self, padded: bool, loss: CustomLoss | None = None) -> Iterator[list[BatchRows]]:
        steps = list(super().epoch(False, loss))  # Padding would be read and decoded too.
        requests = [
            Request(self.items.numbers[rows], keys)
            for step in steps
            for batch in step
            for rows, keys in zip(batch.host_rows, batch.host_keys, strict=True)
        ]
        loaded = self.loader.batches(requests)
        for step in steps:
            yield [self._with_examples(batch, loaded) for batch in step]

    def _with_examples(self, batch: BatchRows, loaded: Iterator[ItemBatch]) -> BatchRows:
        inputs, all_x, all_targets = self.network.inputs, [], []
        for row, client in enumerate(self.work.ids[batch.clients]):
            x, labels, _ = next(loaded)
            keys = None if batch.keys is None else batch.keys[row]
            all_x.append(inputs.features(inputs.upload_tree(x), keys))
            if self.targets is not None:
                all_targets.append(self.targets[batch.rows[row]])
                continue
            targets = self.network.targets(inputs.upload_tree(labels))
            if self.relabel:
                work = ChunkWork(self.work.round, [client], np.array([batch.rows.shape[1]]))
                targets = self.relabel(targets, work)
            all_targets.append(targets)
        batch = batch._replace(examples=(all_x, all_targets))
        if self.count_examples is None:
            return batch
        return self._weigh_by_size(batch, torch.stack([*map(self.count_examples, all_targets)]))

    def _weigh_by_size(self, batch: BatchRows, row_sizes: Tensor) -> BatchRows:
        """Count the examples as the task does. Until it was read, each row counted as one."""
        sizes = row_sizes.sum(1, keepdim=True)
        self.examples += sizes.sum().item() - batch.host_rows.size
        if self.settings.client.reduction == "sum":
            return batch
        mean_size = sizes.to(batch.scale) / batch.rows.shape[1]
        return batch._replace(scale=batch.scale / mean_size.where(sizes > 0, 1))
