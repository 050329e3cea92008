"""Follow a metric from round to round, to keep the best model and to stop early."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fedrun.config.schema import Settings
from fedrun.data.federated import FederatedData
from fedrun.engine.state import State
from fedrun.errors import UsageError, did_you_mean
from fedrun.support.tags import History, lower_is_better, personal_tag, validation_form

_Records = dict[str, tuple[int, float]]  # by tag, the best round and its value


class EarlyStopping:
    """Applies the `stop` settings, and keeps the global model of the best validation round."""

    def __init__(
        self,
        settings: Settings,
        data: FederatedData,
        directions: Mapping[str, str],
        *,
        main_metric: str,
        is_personal: bool,  # whether the clients' personal models are evaluated
        has_global_model: bool,
    ) -> None:
        self._config, self._directions = settings.stop, directions
        try:
            self._bars = {int(round): float(value) for round, value in self._config.bars or []}
        except (TypeError, ValueError):
            raise UsageError("stop.bars takes pairs of a round and a value: [[10,0.5]].") from None
        rules = self._config.patience, self._config.target, self._config.bars
        self.is_on = any(rule is not None for rule in rules)
        name = self._config.metric or main_metric
        is_short = "/" not in name
        self.tag = validation_form(name)
        if is_personal and is_short:
            self.tag = personal_tag(self.tag)
        # best.pt holds the global model, so a validation metric of that model must choose it.
        is_on_validation = validation_form(name).startswith("val/")
        self.best_tag = validation_form(name if is_on_validation else main_metric)
        self._keeps_best = has_global_model and "val" in data.held_out
        if self.is_on and is_short and "val" not in data.held_out:
            raise UsageError(
                "Stopping early goes by a validation split, and there is none. Hold one out with "
                "data.val_fraction, or name another tag with stop.metric.",
                {"data.val_fraction": 0.1},
            )

    def record_round(self, state: State, metrics: dict[str, float], was_evaluated: bool) -> State:
        records = self._update_records(state.records, state.round, metrics)
        best = state.best
        if self._keeps_best and self._best_round(records) == state.round:
            best = State(state.round, state.model_weights, state.buffers)
        if self.is_on and state.round and was_evaluated and self.tag not in records:
            raise UsageError(
                f"stop.metric: the run logs no {self.tag}.{did_you_mean(self.tag, metrics)} "
                f"The tags: {', '.join(sorted(metrics))}."
            )
        has_stopped = state.has_stopped
        if not has_stopped and state.round > 0 and self.tag in metrics:
            has_stopped = self._should_stop(state.round, metrics[self.tag], records[self.tag][0])
        return replace(state, records=records, best=best, has_stopped=has_stopped)

    def rebuild_records(self, stored: dict[str, Any], history: History) -> dict[str, Any]:
        """Recompute the best rounds and values from the history, for a branch or an older run."""
        records: _Records = {}
        for row in history:
            records = self._update_records(records, row["round"], row)
        # Only two models are stored: the latest, and the one that was best until then.
        unneeded = ("optimizer", "server", "clients", "parts", "past", "records")
        latest: dict[str, Any] = stored | {key: {} for key in unneeded} | {"best": None}
        models = {stored["round"]: latest}
        if stored["best"]:
            models[stored["best"]["round"]] = stored["best"]
        best = models.get(self._best_round(records)) if self._keeps_best else None
        return stored | {"records": records, "best": best, "has_stopped": False}

    def _best_round(self, records: _Records) -> int | None:
        return records[self.best_tag][0] if self.best_tag in records else None

    def _update_records(self, records: _Records, round: int, row: Mapping[str, float]) -> _Records:
        records = dict(records)
        for tag in sorted({self.tag, self.best_tag} & row.keys()):
            if tag not in records or self._sign(tag) * row[tag] > self._sign(tag) * records[tag][1]:
                records[tag] = round, row[tag]
        return records

    def _should_stop(self, round: int, value: float, best_round: int) -> bool:
        patience, target = self._config.patience, self._config.target
        sign = self._sign(self.tag)
        on_target = target is not None and sign * value >= sign * target
        misses_bar = sign * value < sign * self._bars.get(round, value)
        return on_target or misses_bar or (patience is not None and round - best_round >= patience)

    def _sign(self, tag: str) -> int:
        return -1 if lower_is_better(tag, self._directions) else 1
