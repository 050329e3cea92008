"""A round's evaluation. Ranks share out the rows, or the clients, and pool their counts."""

import math
import time

import numpy as np
import torch

from fedrun.contracts.part import Named
from fedrun.data.examples import Owners, Split
from fedrun.engine.machine.ranks import Ranks
from fedrun.engine.scoring.by_client import ByClient, ClientRow
from fedrun.engine.scoring.passes import COUPLED_ROWS, Pass, Runner
from fedrun.engine.scoring.personal import Personal
from fedrun.engine.scoring.tally import Scores, Tally
from fedrun.engine.state import State
from fedrun.parts.usercode import seed_own_code
from fedrun.support import seeds

_MOST_FIRST_ROWS = 20_000


class Evaluator:
    def __init__(self, personal: Personal, owners: Owners | None, ranks: Ranks) -> None:
        """The clients are scored if their rows' `owners` are given."""
        settings, data = personal.plan.settings, personal.plan.data
        self._settings, self._task, self._ranks = settings, personal.task, ranks
        self._plan, self._runner = personal.plan, Runner(personal.plan, personal.task.couples_rows)
        self._first_loss: float | None = None
        splits = data.held_out | ({"train": data.train} if settings.eval.train else {})
        self._splits = splits if personal.has_global_model else {}
        subsets = {name: self._subset(name, split) for name, split in splits.items()}
        self._passes = {name: self._own(splits[name], subsets[name]) for name in self._splits}
        self.by_client = None
        if owners:
            self.by_client = ByClient(personal, owners, self._runner, ranks, subsets)
        self.test_counts: Named = {}  # of the latest pass over the test split

    @property
    def client_rows(self) -> list[ClientRow]:
        return self.by_client.rows if self.by_client else []

    @torch.no_grad()
    def measure(self, state: State) -> Scores:
        passes, is_last = dict(self._passes), state.is_last(self._settings)
        is_final = self._settings.eval.final and is_last
        for name, tag in {"test": "final", "val": "final/val"}.items():
            if is_final and name in passes:
                passes[tag] = self._own(self._splits[name], np.arange(len(self._splits[name])))
        seed_own_code(self._settings, "evaluation", state.round)
        metrics: Scores = {}
        for name, one in passes.items():
            tally = self._tally(state, one, 0 if name == "train" else one.split.client_count)
            tally.join(self._ranks)
            scores = tally.scores()
            if name in ("test", "final"):
                self.test_counts = tally.counts
            if name == "train":
                scores = {"global_loss": scores["loss"]}
            metrics |= {f"{name}/{key}": value for key, value in scores.items()}
        if self.by_client and (is_last or self.by_client.is_logged):
            metrics |= self.by_client.measure(state, is_final)
            self.test_counts = self.by_client.test_counts or self.test_counts
        return metrics

    @torch.no_grad()
    def first_loss(self, initial: State) -> float:
        """The size of the untrained model's loss, on the split where that is largest."""
        if self._first_loss is None:
            device, data = self._plan.network.inputs.device, self._plan.data
            buffers = {name: buffer.to(device) for name, buffer in initial.buffers.items()}
            state, losses = State(0, initial.weights.to(device), buffers), []
            for split in [data.train, *data.held_out.values()]:
                rows = np.arange(0, len(split), math.ceil(len(split) / _MOST_FIRST_ROWS))
                tally = self._tally(state, Pass(split, rows, is_kept=False), 0)
                losses.append(abs(tally.scores()["loss"]))
            self._first_loss = max(losses)
        return self._first_loss

    @torch.no_grad()
    def estimated_seconds(self, state: State) -> float:
        """Of one evaluation, from the time that the first batches of each split take."""
        total = 0.0
        for one in self._passes.values():
            sample = Pass(one.split, one.rows[: 2 * self._runner.batch_rows], is_kept=True)
            self._tally(state, sample, 0)  # reads the rows, and warms up
            began = time.perf_counter()
            self._tally(state, sample, 0)
            total += (time.perf_counter() - began) * len(one.rows) / len(sample.rows)
        if self.by_client and self.by_client.is_logged:
            total += self.by_client.estimated_seconds(state)
        return total

    def _tally(self, state: State, one: Pass, clients: int) -> Tally:
        tally = Tally(self._task, clients)
        self._runner.use(state.weights, state.buffers)
        for batch in self._runner.outputs(one):
            tally.add(*batch)
        return tally

    def _own(self, split: Split, rows: np.ndarray) -> Pass:
        """This rank's part of the rows."""
        rank, size = self._ranks.rank, self._ranks.size
        block = COUPLED_ROWS if self._task.couples_rows else 1
        blocks = math.ceil(len(rows) / block)
        own = rows[blocks * rank // size * block : blocks * (rank + 1) // size * block]
        return Pass(split, own, self._runner.can_keep(len(own)))

    def _subset(self, name: str, split: Split) -> np.ndarray:
        most = self._settings.eval.max_examples
        if most is None or most >= len(split):
            return np.arange(len(split))
        rng = seeds.generator(self._settings.data_seed, f"{name} subset")
        return np.sort(rng.choice(len(split), most, replace=False))
