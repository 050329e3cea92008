"""Evaluate the models after a round. The ranks divide the rows or clients, and merge the totals."""

import math
import time
from dataclasses import replace

import numpy as np
import torch

from fedrun.contracts.part import Named
from fedrun.contracts.stage import ChangedSplit
from fedrun.data.examples import Split
from fedrun.data.federated import Owners
from fedrun.engine.machine.ranks import Ranks
from fedrun.engine.scoring.by_client import ClientEvaluator, ClientRow
from fedrun.engine.scoring.passes import EvalPass, PassRunner, changed_split_metrics, sample_pass
from fedrun.engine.scoring.personal import ClientModels
from fedrun.engine.scoring.posterior import PosteriorEvaluator
from fedrun.engine.scoring.tally import Scores, Tally
from fedrun.engine.state import State
from fedrun.support import seeds
from fedrun.support.tags import UNSEEN
from fedrun.support.usercode import seed_user_code


class Evaluator:
    """Evaluates the global model on each split, and per client if the rows' clients are given."""

    def __init__(
        self,
        models: ClientModels,
        owners: Owners | None,
        ranks: Ranks,
        changed_splits: dict[str, ChangedSplit],
    ) -> None:
        self._plan, self._settings = models.plan, models.plan.settings
        self._ranks = ranks
        self._runner = PassRunner(models.plan, models.task)
        self._first_loss: float | None = None
        data = models.plan.data
        splits = data.held_out | ({"train": data.train} if self._settings.eval.train else {})
        subsets = {name: self._sample_rows(name, split) for name, split in splits.items()}
        # With local parameters, there is no complete global model to evaluate.
        names = [] if models.local_parameters else list(splits)
        self._passes = {name: self._rank_pass(splits[name], subsets[name]) for name in names}
        if "test" in self._passes:
            test = self._passes["test"]
            self._passes |= {k: replace(test, changed=v) for k, v in changed_splits.items()}
        self.by_client = None
        if owners:
            # Without a global model, the clients' own models are scored on the changed splits.
            changed = changed_splits if models.local_parameters else {}
            self.by_client = ClientEvaluator(models, owners, self._runner, ranks, subsets, changed)
        self.posterior = PosteriorEvaluator(models.plan, models.algorithm, models.task, ranks)
        self.test_counts: Named = {}  # from the latest evaluation on the test split
        self.client_rows: list[ClientRow] = []

    @torch.no_grad()
    def measure(self, state: State) -> Scores:
        passes = dict(self._passes)
        is_last = state.is_last(self._settings)
        is_final = self._settings.eval.final and is_last
        final_prefixes = {"test": "final", "val": "final/val", UNSEEN: f"final/{UNSEEN}"}
        for name, prefix in final_prefixes.items():
            if is_final and name in passes:
                split = passes[name].split
                passes[prefix] = self._rank_pass(split, np.arange(len(split)))
        seed_user_code(self._settings, "evaluation", state.round)
        metrics: Scores = {}
        for prefix, eval_pass in passes.items():
            is_pooled = prefix == "train" or eval_pass.changed
            client_count = 0 if is_pooled else eval_pass.split.client_count
            tally = self._run(state, eval_pass, client_count)
            tally.merge_ranks(self._ranks)
            if eval_pass.changed:
                metrics |= changed_split_metrics(prefix, eval_pass.changed, tally)
                continue
            scores = tally.scores()
            if prefix in ("test", "final"):
                self.test_counts = tally.counts
            if prefix == "train":
                scores = {"global_loss": scores["loss"]}
            metrics |= {f"{prefix}/{name}": value for name, value in scores.items()}
        metrics |= self.posterior.measure(state, self._passes)
        if self.by_client and (is_last or self.by_client.is_logged):
            metrics |= self.by_client.measure(state, is_final)
            self.test_counts = self.by_client.test_counts or self.test_counts
            self.client_rows = self.by_client.rows
        return metrics

    @torch.no_grad()
    def first_loss(self, initial: State) -> float:
        """Return the largest absolute loss that the untrained model has on any split."""
        if self._first_loss is None:
            device, data = self._plan.network.inputs.device, self._plan.data
            buffers = {name: buffer.to(device) for name, buffer in initial.buffers.items()}
            state = State(0, initial.weights.to(device), buffers)
            losses = []
            for split in [data.train, *data.held_out.values()]:
                tally = self._run(state, sample_pass(split))
                losses.append(abs(tally.scores()["loss"]))
            self._first_loss = max(losses)
        return self._first_loss

    @torch.no_grad()
    def estimated_seconds(self, state: State) -> float:
        """Estimate the time of one evaluation from the first two batches of each split."""
        total = 0.0
        for full in self._passes.values():
            rows = full.rows[: 2 * self._runner.rows_per_batch]
            sample = EvalPass(full.split, rows, use_cache=True)
            self._run(state, sample)  # The first run reads the rows and warms up.
            start = time.perf_counter()
            self._run(state, sample)
            total += (time.perf_counter() - start) * len(full.rows) / len(rows)
        if self.by_client and self.by_client.is_logged:
            total += self.by_client.estimated_seconds(state)
        return total

    def _run(self, state: State, eval_pass: EvalPass, client_count: int = 0) -> Tally:
        self._runner.set_model(state.model_weights, state.buffers)
        return self._runner.run(eval_pass, client_count)

    def _rank_pass(self, split: Split, rows: np.ndarray) -> EvalPass:
        rank, size = self._ranks.rank, self._ranks.size
        block = self._runner.block_rows
        blocks = math.ceil(len(rows) / block)
        share = rows[blocks * rank // size * block : blocks * (rank + 1) // size * block]
        return EvalPass(split, share, self._runner.can_cache(len(share)))

    def _sample_rows(self, name: str, split: Split) -> np.ndarray:
        limit = self._settings.eval.max_examples
        if limit is None or limit >= len(split):
            return np.arange(len(split))
        rng = seeds.generator(self._settings.data_seed, f"{name} subset")
        return np.sort(rng.choice(len(split), limit, replace=False))
