"""Keep a task's statistics for each block of rows, so that any resample of blocks is quick."""

from collections.abc import Iterable

import numpy as np
import torch
from scipy import sparse

from fedrun.contracts.part import Named
from fedrun.engine.scoring.tally import Scores, Tally


class BlockTotals:
    """Holds each block's sums as a sparse row, since a small block's confusion matrix is sparse."""

    def __init__(self, tallies: Iterable[tuple[int, Tally]]) -> None:
        """A block may have several tallies. Blocks are numbered from 0."""
        blocks, vectors, samples = [], [], []
        for block, tally in tallies:
            means, counts = tally.means, tally.counts
            sums = [tally.examples, *(mean * tally.examples for mean in means.values())]
            flat = [counts[name].numpy().ravel() for name in counts]
            vectors.append(sparse.csr_array(np.concatenate([sums, *flat])[None]))
            blocks.append(block)
            samples.append(tally.samples)
        self.count = max(blocks) + 1
        self._blocks, self._sums = np.array(blocks), sparse.vstack(vectors).T.tocsr()
        self._mean_names = list(means)
        self._shapes = {name: values.shape for name, values in counts.items()}
        self._samples = {name: torch.cat([of[name] for of in samples]) for name in samples[0]}
        lengths = [len(next(iter(of.values()), ())) for of in samples]
        self._block_of_sample = np.repeat(blocks, lengths)

    def of_all_rows(self) -> tuple[Scores, Named]:
        return self.resample(np.ones(self.count, int))

    def resample(self, draws: np.ndarray) -> tuple[Scores, Named]:
        """Return the means, and the argument of `Task.metrics`, for so many draws of each block."""
        sizes = [1, len(self._mean_names), *(shape.numel() for shape in self._shapes.values())]
        sums = torch.from_numpy(self._sums @ draws[self._blocks].astype(float))
        examples, totals, *flat = sums.split(sizes)
        means = dict(zip(self._mean_names, (totals / examples).tolist(), strict=True))
        counts = dict(
            zip(self._shapes, map(torch.reshape, flat, self._shapes.values()), strict=True)
        )
        times = draws[self._block_of_sample]
        rows = torch.from_numpy(np.repeat(np.arange(len(times)), times))
        return means, counts | {name: values[rows] for name, values in self._samples.items()}
