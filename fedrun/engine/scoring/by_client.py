"""Each client's model on that client's own held-out rows."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fedrun.contracts.part import Named
from fedrun.data.examples import Owners
from fedrun.engine.machine.ranks import Ranks
from fedrun.engine.scoring.passes import Pass, Runner
from fedrun.engine.scoring.personal import Personal
from fedrun.engine.scoring.tally import Scores, Tally, across_clients
from fedrun.engine.state import State

ClientRow = dict[str, Any]  # a line of clients.csv
Passes = dict[str, dict[int, Pass]]  # by the prefix of their pooled tags, then by client

FEW = 10  # Up to so many clients get curves of their own.
CHARTED = ("loss", "accuracy", "auroc")
_PREFIXES = {"test": "personal", "val": "personal/val"}


class ByClient:
    """`subsets` are the rows that are scored, by split."""

    def __init__(
        self,
        personal: Personal,
        owners: Owners,
        runner: Runner,
        ranks: Ranks,
        subsets: dict[str, np.ndarray],
    ) -> None:
        self._plan, self._task, self._personal = personal.plan, personal.task, personal
        self._runner, self._ranks = runner, ranks
        self._owners = owners
        self._passes = self._passes_over(subsets, "")
        self.is_charted = len(self._owners.names) <= FEW
        self.is_logged = personal.is_personal or self.is_charted
        self.rows: list[ClientRow] = []  # of the latest test
        self.test_counts: Named = {}  # of the personal models, pooled

    def measure(self, state: State, is_final: bool) -> Scores:
        passes = self._passes
        if is_final:
            whole = {name: np.arange(len(own)) for name, own in self._plan.data.held_out.items()}
            passes = passes | self._passes_over(whole, "final/")
        metrics: Scores = {}
        for prefix, (pools, by_client) in self._scored(state, passes).items():
            if self._personal.is_personal:
                metrics |= self._pooled(prefix, pools, by_client)
            if prefix.endswith("personal"):
                self.rows = [self._row(client, by_client[client]) for client in sorted(by_client)]
                self.test_counts = pools["personal"].counts if self._personal.is_personal else {}
            if prefix == "personal" and self.is_charted:
                charted = ((row, name) for name in CHARTED for row in self.rows if name in row)
                metrics |= {f"clients/{name}/{row['client']}": row[name] for row, name in charted}
        return metrics

    def estimated_seconds(self, state: State) -> float:
        clients = self._own_clients(self._passes)
        began = time.perf_counter()
        for _ in self._tallies(state, self._passes, clients[:4]):
            pass
        return (time.perf_counter() - began) * len(clients) / max(len(clients[:4]), 1)

    def _scored(
        self, state: State, passes: Passes
    ) -> dict[str, tuple[dict[str, Tally], dict[int, Scores]]]:
        """For each pass, the pools of the clients that train and of the others, and all scores."""
        pools = {
            own: {kind: Tally(self._task) for kind in ("personal", "unseen")} for own in passes
        }
        scores: dict[str, dict[int, Scores]] = defaultdict(dict)
        for prefix, client, tally in self._tallies(state, passes, self._own_clients(passes)):
            pools[prefix]["personal" if self._owners.sizes[client] else "unseen"].merge(tally)
            scores[prefix][client] = {"examples": tally.examples, **tally.scores()}
        for theirs in self._ranks.gather(dict(scores)):
            for prefix, by_client in theirs.items():
                scores[prefix] |= by_client
        for prefix in passes:
            for pool in pools[prefix].values():
                pool.join(self._ranks)
        return {prefix: (pools[prefix], scores[prefix]) for prefix in passes}

    def _tallies(
        self, state: State, passes: Passes, clients: Sequence[int]
    ) -> Iterator[tuple[str, int, Tally]]:
        in_use = None
        for client, model in self._personal.models(state, clients):
            if model is not in_use:
                self._runner.use(model.weights, model.buffers)
                in_use = model
            for prefix, by_client in passes.items():
                if client in by_client:
                    tally = Tally(self._task)
                    for batch in self._runner.outputs(by_client[client]):
                        tally.add(*batch)
                    if tally.examples:
                        yield prefix, client, tally

    def _pooled(self, prefix: str, pools: dict[str, Tally], by_client: dict[int, Scores]) -> Scores:
        metrics: Scores = {}
        for kind, pool in pools.items():
            if pool.examples:
                trains = kind == "personal"
                own = [v for k, v in by_client.items() if bool(self._owners.sizes[k]) == trains]
                scores = pool.scores()
                for name in pool.row_metrics:
                    values = [one[name] for one in own]
                    scores |= across_clients(name, values, self._task.metric_directions)
                start = prefix.replace("personal", kind)
                metrics |= {f"{start}/{name}": value for name, value in scores.items()}
        return metrics

    def _row(self, client: int, scores: Scores) -> ClientRow:
        return {
            "client": self._owners.names[client],
            **scores,
            "examples": round(scores["examples"]),
            "train_examples": int(self._owners.sizes[client]),
        }

    def _own_clients(self, passes: Passes) -> list[int]:
        everyone = sorted({client for by_client in passes.values() for client in by_client})
        return everyone[self._ranks.rank :: self._ranks.size]

    def _passes_over(self, subsets: dict[str, np.ndarray], start: str) -> Passes:
        passes: Passes = {}
        for name, owner in self._owners.of_rows.items():
            if name == "test" or self._personal.is_personal:
                rows = subsets[name][np.argsort(owner[subsets[name]], kind="stable")]
                clients, firsts = np.unique(owner[rows], return_index=True)
                split, is_kept = self._plan.data.held_out[name], self._runner.can_keep(len(rows))
                parts = (Pass(split, own, is_kept) for own in np.split(rows, firsts[1:]))
                passes[start + _PREFIXES[name]] = dict(zip(clients.tolist(), parts, strict=True))
        return passes
