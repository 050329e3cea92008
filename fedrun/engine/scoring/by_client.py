"""Evaluate each client's model on the held-out rows that belong to that client."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedrun.contracts.part import Named
from fedrun.contracts.stage import ChangedSplit
from fedrun.data.federated import Owners
from fedrun.engine.machine.ranks import Ranks
from fedrun.engine.scoring.passes import EvalPass, PassRunner, changed_split_metrics
from fedrun.engine.scoring.personal import ClientModels
from fedrun.engine.scoring.tally import Scores, Tally, summarize_clients
from fedrun.engine.state import State
from fedrun.support.tags import UNSEEN

ClientRow = dict[str, Any]  # a line of clients.csv
_Passes = dict[str, dict[int, EvalPass]]  # by the prefix of their metrics' tags, then by client
_Pools = dict[str, Tally]  # "personal" sums the clients that train, and "unseen" the other clients

MAX_CHARTED_CLIENTS = 10  # Up to this many clients, each client's metrics get separate curves.
CHARTED_METRICS = ("loss", "accuracy", "auroc", "dice", "c_index")


@dataclass
class ClientEvaluator:
    """Computes each client's metrics, and pools them over the clients if models are personal."""

    models: ClientModels
    owners: Owners
    runner: PassRunner
    ranks: Ranks
    subsets: dict[str, np.ndarray]  # the rows to evaluate, by split
    changed_splits: dict[str, ChangedSplit]  # copies of the test split, by name

    def __post_init__(self) -> None:
        self._splits = self.models.plan.data.held_out
        self._passes = self._make_passes(self.subsets, "")
        for name, changed in self.changed_splits.items():
            by_client = self._passes.get("personal", {}).items()
            self._passes[name] = {i: replace(rows, changed=changed) for i, rows in by_client}
        self._is_charted = len(self.owners.names) <= MAX_CHARTED_CLIENTS
        self.is_logged = self.models.is_personal or self._is_charted
        self.rows: list[ClientRow] = []  # from the latest evaluation on the test split
        self.test_counts: Named = {}  # the personal models' pooled counts on the test split

    def measure(self, state: State, is_final: bool) -> Scores:
        passes = self._passes
        if is_final:
            all_rows = {name: np.arange(len(split)) for name, split in self._splits.items()}
            passes = passes | self._make_passes(all_rows, "final/")
        pools, scores = self._evaluate(state, passes)
        metrics: Scores = {}
        for prefix, by_client in scores.items():
            if changed := self.changed_splits.get(prefix):
                metrics |= changed_split_metrics(prefix, changed, pools[prefix]["personal"])
            elif self.models.is_personal:
                metrics |= self._pooled_metrics(prefix, pools[prefix], by_client)
            if prefix in ("personal", "final/personal"):  # This is the test split.
                self.rows = [self._row(client, by_client[client]) for client in sorted(by_client)]
                if self.models.is_personal:
                    self.test_counts = pools[prefix]["personal"].counts
            if prefix == "personal" and self._is_charted:
                for name in CHARTED_METRICS:
                    rows = [row for row in self.rows if name in row]
                    metrics |= {f"clients/{name}/{row['client']}": row[name] for row in rows}
        return metrics

    def estimated_seconds(self, state: State) -> float:
        clients = self._clients_of_rank(self._passes)
        start = time.perf_counter()
        list(self._run_passes(state, self._passes, clients[:4]))
        return (time.perf_counter() - start) * len(clients) / max(len(clients[:4]), 1)

    def _evaluate(
        self, state: State, passes: _Passes
    ) -> tuple[dict[str, _Pools], dict[str, dict[int, Scores]]]:
        """Return the totals over clients and each client's scores, by tag prefix, for all ranks."""
        task = self.models.task
        pools = {prefix: {"personal": Tally(task), "unseen": Tally(task)} for prefix in passes}
        scores: dict[str, dict[int, Scores]] = {prefix: {} for prefix in passes}
        for prefix, client, tally in self._run_passes(state, passes, self._clients_of_rank(passes)):
            pools[prefix][self._pool_name(client)].merge(tally)
            scores[prefix][client] = {"examples": tally.examples, **tally.scores()}
        scores_by_rank = self.ranks.gather(scores)
        for prefix in passes:
            for rank_scores in scores_by_rank:
                scores[prefix] |= rank_scores[prefix]
            for pool in pools[prefix].values():
                pool.merge_ranks(self.ranks)
        return pools, scores

    def _run_passes(
        self, state: State, passes: _Passes, clients: list[int]
    ) -> Iterator[tuple[str, int, Tally]]:
        current_model = None
        for client, model in self.models.for_clients(state, clients):
            if model is not current_model:
                self.runner.set_model(model.weights, model.buffers)
                current_model = model
            for prefix, by_client in passes.items():
                if client in by_client:
                    tally = self.runner.run(by_client[client])
                    if tally.examples:
                        yield prefix, client, tally

    def _pooled_metrics(self, prefix: str, pools: _Pools, by_client: dict[int, Scores]) -> Scores:
        metrics: Scores = {}
        for pool_name, pool in pools.items():
            if pool.examples:
                members = [client for client in by_client if self._pool_name(client) == pool_name]
                scores = pool.scores()
                for name in pool.row_metrics:
                    values = [by_client[client][name] for client in members]
                    scores |= summarize_clients(name, values, self.models.task.metric_directions)
                pool_prefix = prefix.replace("personal", pool_name, 1)
                metrics |= {f"{pool_prefix}/{name}": value for name, value in scores.items()}
        return metrics

    def _pool_name(self, client: int) -> str:
        return "personal" if self.owners.sizes[client] else "unseen"

    def _row(self, client: int, scores: Scores) -> ClientRow:
        row: ClientRow = {"client": self.owners.names[client], **scores}
        row["examples"] = round(scores["examples"])
        row["train_examples"] = int(self.owners.sizes[client])
        return row

    def _clients_of_rank(self, passes: _Passes) -> list[int]:
        all_clients = sorted({client for by_client in passes.values() for client in by_client})
        return all_clients[self.ranks.rank :: self.ranks.size]

    def _make_passes(self, subsets: dict[str, np.ndarray], prefix: str) -> _Passes:
        """Group these rows by client. Splits other than test are used only for personal models."""
        passes: _Passes = {}
        for name, row_clients in self.owners.of_rows.items():
            is_test = name in ("test", UNSEEN)  # These two splits have no client in common.
            if is_test or self.models.is_personal:
                rows = subsets[name][np.argsort(row_clients[subsets[name]], kind="stable")]
                ids, starts = np.unique(row_clients[rows], return_index=True)
                use_cache = self.runner.can_cache(len(rows))
                tag = prefix + ("personal" if is_test else f"personal/{name}")
                for client, group in zip(ids.tolist(), np.split(rows, starts[1:]), strict=True):
                    by_client = passes.setdefault(tag, {})
                    by_client[client] = EvalPass(self._splits[name], group, use_cache)
        return passes
