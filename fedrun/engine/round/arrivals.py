"""A round's updates as they arrive. They go into running sums, so that memory does not grow with
the cohort, unless a stage needs all of them at once.
"""

from collections.abc import Sequence
from typing import Any

import torch

from fedrun.contracts.part import Named
from fedrun.engine.gradients.objective import weighted_sum
from fedrun.engine.local.chunk import Chunk
from fedrun.engine.machine.ranks import Ranks
from fedrun.engine.machine.spill import StoreTensor
from fedrun.engine.network.inputs import Inputs
from fedrun.engine.round.draw import DrawnCohort
from fedrun.engine.round.stages import Pipeline, place_row
from fedrun.engine.round.sums import Sums, squared_norms

_SMALL_BYTES = 2**20  # for one client. Past this, a copy takes far longer than the wait for it.


class Arrivals:
    def __init__(
        self, members: DrawnCohort, pipeline: Pipeline, inputs: Inputs, keep: StoreTensor
    ) -> None:
        self._members, self._pipeline, self._stages = members, pipeline, pipeline.stages
        self._device, self._keep = inputs.device, keep
        self._rows: Named = {}  # zero for the clients of other ranks
        self.sums = Sums(inputs)
        # A stage's own mean is the only one that the server may see.
        is_plain = not (self._stages.aggregates or self._stages.adjusting)
        has_two_means = is_plain and members.population_shares is not None
        self._by_population = Sums(inputs) if has_two_means else None
        self.client_states: dict[int, Named] = {}

    def add(self, ids: Sequence[int], chunk: Chunk) -> None:
        places = self._members.places(ids)
        self.sums.add_training(chunk)
        self.sums.add_tags(chunk.tags, self._members.shares[places])
        for name, rows in (chunk.state | _small_ones_on_host(chunk.state)).items():
            for client, row in zip(ids, rows, strict=True):
                self.client_states.setdefault(client, {})[name] = self._keep(row)
        if self._stages.sending or self._stages.need_all_rows:
            for row, client in enumerate(ids):
                self._add_one(client, chunk.update_of(row), dict(chunk.up_bytes))
        else:
            self.sums.add_bytes(chunk.up_bytes, len(ids))
            self._add_update(chunk.update, places, chunk.objective.weighted_sum)

    def joined(self, ranks: Ranks) -> Named:
        """All ranks' updates as one, or nothing if none has arrived."""
        self._take_stage_tags()
        self.sums.join(ranks)
        if self._by_population:
            self._by_population.join(ranks)
        if self._stages.need_all_rows and len(self._members.ids):
            [rows] = ranks.sum([self._rows], self._device)
            rows = self._pipeline.gathered(rows)  # Every rank does the same here.
            self._take_stage_tags()
            self._add_update(rows, slice(None))
            if self._stages.aggregates:
                return self._pipeline.aggregated(rows)
        return self.sums.mean

    @property
    def population_mean(self) -> Named:
        """See `Server`. It is empty where it is the same as the mean."""
        return self._by_population.mean if self._by_population else {}

    def metrics(self) -> dict[str, float]:
        if not len(self._members.ids):
            return {}
        training = {name: value.item() for name, value in self.sums.training.items()}
        square = squared_norms(self.sums.update["delta"]).item()
        spread = training["squares"] - square
        return {
            "train/loss": training["loss"] / (training["examples"] or 1),
            "update/norm": square**0.5,
            "update/drift": max(spread, 0.0) ** 0.5 if len(self._members.ids) > 1 else 0.0,
            **{name: self.sums.tags[name].item() for name in sorted(self.sums.tags)},
        }

    def _add_one(self, client: int, update: Named, sizes: dict[str, float]) -> None:
        update = self._pipeline.send(self._stages.early, update, client, sizes)
        self.sums.add_bytes({name: sizes.get(name, own.nbytes) for name, own in update.items()})
        places = self._members.places([client])
        if self._stages.need_all_rows:
            place_row(self._rows, update, places[0], len(self._members.ids))
        else:
            rows = {name: value[None] for name, value in update.items()}
            self._add_update(rows, places)

    def _add_update(self, rows: Named, places: Any, add_vectors: Any = weighted_sum) -> None:
        self.sums.add_update(rows, self._members.shares[places], add_vectors)
        if self._by_population and (shares := self._members.population_shares) is not None:
            self._by_population.add_update(rows, shares[places], add_vectors)

    def _take_stage_tags(self) -> None:
        self.sums.tags |= self._pipeline.tags
        self._pipeline.tags = {}


def _small_ones_on_host(state: Named) -> Named:
    """A chunk's small tensors, each [clients, ...], in one copy from the GPU for each type.

    The host waits for every copy, and a network has hundreds of such tensors for each client.
    """
    by_type: dict[torch.dtype, Named] = {}
    for name, rows in state.items():
        if rows.is_cuda and rows.nbytes <= len(rows) * _SMALL_BYTES:
            by_type.setdefault(rows.dtype, {})[name] = rows
    on_host = {}
    for tensors in by_type.values():
        joined = torch.cat([rows.flatten() for rows in tensors.values()]).cpu()
        pieces = joined.split([rows.numel() for rows in tensors.values()])
        for (name, rows), piece in zip(tensors.items(), pieces, strict=True):
            on_host[name] = piece.view(rows.shape)
    return on_host
