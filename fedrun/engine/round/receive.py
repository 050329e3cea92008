"""Receiving the clients' updates, and combining them into their weighted mean."""

from collections.abc import Sequence

import numpy as np
import torch

from fedrun.contracts.part import Named
from fedrun.engine.gradients.objective import weighted_sum
from fedrun.engine.local.chunk import ChunkResult
from fedrun.engine.machine.ranks import Ranks
from fedrun.engine.network.inputs import Inputs
from fedrun.engine.round.draw import DrawnCohort
from fedrun.engine.round.stages import StageRunner, set_row
from fedrun.engine.round.sums import AddVectors, Sums, squared_norms
from fedrun.engine.round.traffic import Traffic

_SMALL_BYTES = 2**20  # For a larger tensor of one client, the copy takes longer than the wait.


class ReceivedUpdates:
    """Adds each update to running sums, so that memory does not grow with the cohort.

    The updates are kept one by one only if a stage, such as the median, needs all of them at once.
    """

    def __init__(
        self, cohort: DrawnCohort, runner: StageRunner, traffic: Traffic, inputs: Inputs
    ) -> None:
        self._cohort, self._runner, self._stages = cohort, runner, runner.stages
        self._traffic, self._device = traffic, inputs.device
        self.client_states: dict[int, Named] = {}
        self._rows: Named = {}  # The rows of other ranks' clients stay zero until `combine`.
        self._stage_tags: Named = {}
        self._sums = Sums(inputs)
        self._population_sums = None
        # If a stage computes the mean, the server must not see a second mean that bypasses it.
        stage_makes_mean = self._stages.aggregates or self._stages.adjusting
        if cohort.population_shares is not None and not stage_makes_mean:
            self._population_sums = Sums(inputs)

    def add(self, ids: Sequence[int], result: ChunkResult) -> None:
        """Receive the result of one chunk of clients."""
        positions = self._cohort.positions(ids)
        self._sums.add_metrics(result, self._cohort.shares[positions])
        self._traffic.count_download(result)
        for name, rows in (result.state | _copy_small_tensors_to_host(result.state)).items():
            for client, row in zip(ids, rows, strict=True):
                self.client_states.setdefault(client, {})[name] = self._runner.store_tensor(row)

        sizes = self._traffic.update_bytes(result)
        if not (self._stages.sending or self._stages.need_all_rows):
            self._traffic.count_upload(sizes, len(ids))
            self._add_to_sums(result.update, positions, result.objective.weighted_sum)
            return
        for row, client in enumerate(ids):
            update, compressed_sizes = self._runner.send(
                self._stages.before_gathering, result.update_of(row), client, self._stage_tags
            )
            tensor_sizes = {name: value.nbytes for name, value in update.items()}
            known_sizes = tensor_sizes | sizes | compressed_sizes
            self._traffic.count_upload({name: known_sizes[name] for name in update})
            if self._stages.need_all_rows:
                set_row(self._rows, update, positions[row], len(self._cohort.ids))
            else:
                as_one_row = {name: value[None] for name, value in update.items()}
                self._add_to_sums(as_one_row, positions[[row]])

    def combine(self, ranks: Ranks) -> Named:
        """Return the mean of all ranks' updates. It is empty if no update has arrived."""
        self._sums.tags |= self._stage_tags
        self._sums.combine(ranks)
        self._traffic.combine(ranks)
        if self._population_sums:
            self._population_sums.combine(ranks)
        if self._stages.need_all_rows and len(self._cohort.ids):
            [rows] = ranks.sum([self._rows], self._device)
            rows, tags = self._runner.gather(rows)  # From here on, every rank does the same.
            self._sums.tags |= tags
            self._add_to_sums(rows, np.arange(len(self._cohort.ids)))
            if self._stages.aggregates:
                return self._runner.aggregate(rows)
        return self._sums.mean

    @property
    def tags(self) -> Named:
        """The weighted mean of each value that the algorithm or a stage logged for its clients."""
        return self._sums.tags

    @property
    def population_mean(self) -> Named:
        """The mean under `server.weighting` if the participation set other weights, else empty."""
        return self._population_sums.mean if self._population_sums else {}

    def metrics(self) -> dict[str, float]:
        if not len(self._cohort.ids):
            return {}
        totals = {name: value.item() for name, value in self._sums.totals.items()}
        squared_norm = squared_norms(self._sums.update["delta"]).item()
        variance = totals["squared_norms"] - squared_norm
        return {
            "train/loss": totals["loss"] / (totals["examples"] or 1),
            "update/norm": squared_norm**0.5,
            "update/drift": max(variance, 0.0) ** 0.5 if len(self._cohort.ids) > 1 else 0.0,
            **{name: self.tags[name].item() for name in sorted(self.tags)},
        }

    def _add_to_sums(
        self, rows: Named, positions: np.ndarray, add_vectors: AddVectors = weighted_sum
    ) -> None:
        self._sums.add_update(rows, self._cohort.shares[positions], add_vectors)
        if self._population_sums and (shares := self._cohort.population_shares) is not None:
            self._population_sums.add_update(rows, shares[positions], add_vectors)


def _copy_small_tensors_to_host(state: Named) -> Named:
    """Copy a chunk's small tensors from the GPU, with a single transfer for each dtype.

    The host waits for every transfer, and a network has hundreds of such tensors for each client.
    """
    by_dtype: dict[torch.dtype, Named] = {}
    for name, rows in state.items():
        if rows.is_cuda and rows.nbytes <= len(rows) * _SMALL_BYTES:
            by_dtype.setdefault(rows.dtype, {})[name] = rows
    on_host = {}
    for tensors in by_dtype.values():
        joined = torch.cat([rows.flatten() for rows in tensors.values()]).cpu()
        pieces = joined.split([rows.numel() for rows in tensors.values()])
        for (name, rows), piece in zip(tensors.items(), pieces, strict=True):
            on_host[name] = piece.view(rows.shape)
    return on_host
