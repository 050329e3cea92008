"""Receiving the clients' updates, and combining them into their weighted mean."""

from collections.abc import Sequence

import numpy as np
import torch

from fedrun.contracts.part import Named
from fedrun.engine.gradients.objective import weighted_sum
from fedrun.engine.local.chunk import ChunkResult, ChunkTrainer
from fedrun.engine.machine.ranks import Ranks
from fedrun.engine.round.stages import StageRunner, set_row
from fedrun.engine.round.sums import AddVectors, Sums, squared_norms
from fedrun.engine.round.traffic import Traffic

_SMALL_BYTES = 2**20  # For a larger tensor of one client, the copy takes longer than the wait.


class ReceivedUpdates:
    """Adds each update to running sums, so that memory does not grow with the cohort.

    The updates are kept one by one only if a stage, such as the median, needs all of them at once.
    """

    def __init__(self, trainer: ChunkTrainer, runner: StageRunner) -> None:
        self._runner, self._cohort, self._stages = runner, runner.cohort, runner.stages
        self.traffic = Traffic(trainer, runner.state)
        self._groups = trainer.algorithm.sums_by_group
        self._keeps_rows = self._stages.need_all_rows or trainer.algorithm.gathers_updates
        self.rows: Named = {}  # The rows of other ranks' clients stay zero until `combine`.
        self.steps = np.zeros(len(self._cohort.ids), np.int64)  # So do their steps.
        self._stage_tags: Named = {}
        self.sums = Sums(trainer.plan.network.inputs)
        # These follow `server.weighting`, and stay empty unless the participation sets weights.
        self.population_sums = Sums(trainer.plan.network.inputs)
        # If a stage computes the mean, the server must not see a second mean that bypasses it.
        stage_makes_mean = self._stages.aggregating or self._stages.adjusting
        self._population_shares = None if stage_makes_mean else self._cohort.population_shares

    def add(self, ids: Sequence[int], result: ChunkResult) -> None:
        positions = self._cohort.positions(ids)
        self.sums.add_metrics(result, self._cohort.shares[positions])
        self.traffic.count_download(result)
        self.steps[positions] = result.steps
        for name, rows in _copy_small_tensors_to_host(result.state).items():
            for client, row in zip(ids, rows, strict=True):
                self._runner.client_tensors[client, name] = self._runner.store_tensor(row)

        sizes = self.traffic.update_bytes(result)
        if not (self._stages.sending or self._keeps_rows):
            self.traffic.count_upload(sizes, len(ids))
            self._add_to_sums(result.update, positions, result.objective.weighted_sum)
            return
        for row, client in enumerate(ids):
            update, compressed_sizes = self._runner.send(
                self._stages.sending_early, result.update_of(row), client, self._stage_tags
            )
            tensor_sizes = {name: value.nbytes for name, value in update.items()}
            known_sizes = tensor_sizes | sizes | compressed_sizes
            self.traffic.count_upload({name: known_sizes[name] for name in update})
            self.traffic.compressed.update(compressed_sizes)
            if self._keeps_rows:
                set_row(self.rows, update, positions[row], len(self._cohort.ids))
            else:
                as_one_row = {name: value[None] for name, value in update.items()}
                self._add_to_sums(as_one_row, positions[[row]])

    def combine(self, ranks: Ranks) -> Named:
        """Return the mean of all ranks' updates. It is empty if no update has arrived."""
        self.sums.tags |= self._stage_tags
        self.sums.combine(ranks)
        if self._stages.recording:
            self.steps = np.sum(ranks.gather(self.steps), axis=0)
        self.traffic.combine(ranks)
        if self._population_shares is not None:
            self.population_sums.combine(ranks)
        if self._keeps_rows and len(self._cohort.ids):
            [rows] = ranks.sum([self.rows], self._runner.theta.device)
            self.rows, tags = self._runner.gather(rows)  # From here on, every rank does the same.
            self.sums.tags |= tags
            self._add_to_sums(self.rows, np.arange(len(self._cohort.ids)))
            if self._stages.aggregating:
                return self._runner.aggregate(self.rows)
        return self.sums.mean

    def metrics(self) -> dict[str, float]:
        if not len(self._cohort.ids):
            return {}
        totals = {name: value.item() for name, value in self.sums.totals.items()}
        squared_norm = squared_norms(self.sums.update["delta"]).item()
        variance = totals["squared_norms"] - squared_norm
        return {
            "train/loss": totals["loss"] / (totals["examples"] or 1),
            "update/norm": squared_norm**0.5,
            "update/drift": max(variance, 0.0) ** 0.5 if len(self._cohort.ids) > 1 else 0.0,
            **{name: value.item() for name, value in sorted(self.sums.tags.items())},
        }

    def _add_to_sums(
        self, rows: Named, positions: np.ndarray, add_vectors: AddVectors = weighted_sum
    ) -> None:
        self.sums.add_update(rows, self._cohort.shares[positions], add_vectors)
        if self._groups:
            self.sums.add_by_group(rows, self._cohort.shares[positions], self._groups)
        if self._population_shares is not None:
            self.population_sums.add_update(rows, self._population_shares[positions], add_vectors)


def _copy_small_tensors_to_host(state: Named) -> Named:
    """Return a chunk's state with its small tensors on the host, by one transfer for each dtype.

    The host waits for every transfer, and a network has hundreds of such tensors for each client.
    """
    by_dtype: dict[torch.dtype, Named] = {}
    for name, rows in state.items():
        if rows.is_cuda and rows.nbytes <= len(rows) * _SMALL_BYTES:
            by_dtype.setdefault(rows.dtype, {})[name] = rows
    state = dict(state)
    for tensors in by_dtype.values():
        joined = torch.cat([rows.flatten() for rows in tensors.values()]).cpu()
        pieces = joined.split([rows.numel() for rows in tensors.values()])
        for (name, rows), piece in zip(tensors.items(), pieces, strict=True):
            state[name] = piece.view(rows.shape)
    return state
