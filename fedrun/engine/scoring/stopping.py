"""Following the validation score: the best round's model, and ending early."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fedrun.config.schema import Settings
from fedrun.data.examples import FederatedData
from fedrun.engine.state import State
from fedrun.errors import UsageError, nearest
from fedrun.support.tags import History, lower_is_better, personal_twin


class Stopping:
    """`is_personal` if the clients' own models are scored."""

    def __init__(
        self,
        settings: Settings,
        data: FederatedData,
        directions: Mapping[str, str],
        *,
        is_personal: bool,
        has_global_model: bool,
    ) -> None:
        self._config, self._directions = settings.stop, directions
        self._bars = _by_round(self._config.bars or [])
        rules = self._config.patience, self._config.target, self._config.bars
        self.is_on = any(rule is not None for rule in rules)
        is_classes = data.task in ("multiclass", "multilabel") and settings.task.is_built_in
        usual = "val/macro_f1" if is_classes else "val/loss"
        self.tag = self._config.metric or (personal_twin(usual) if is_personal else usual)
        # The tag that chooses best.pt, which is the global model.
        self.best_tag = self.tag if self.tag.startswith("val/") else usual
        self._keeps_best = has_global_model and "val" in data.held_out
        if self.is_on and not self._config.metric and "val" not in data.held_out:
            raise UsageError(
                "Stopping early goes by a validation split, and there is none. Hold one out with "
                "data.val_fraction, or name another tag with stop.metric.",
                {"data.val_fraction": 0.1},
            )

    def judged(self, state: State, metrics: Mapping[str, float], was_evaluated: bool) -> State:
        """The state with this round's scores taken into account."""
        records = self._with_row(state.records, state.round, metrics)
        best = state.best
        if self._keeps_best and records.get(self.best_tag, [None])[0] == state.round:
            best = State(state.round, state.weights, state.buffers)
        if self.is_on and state.round and was_evaluated and self.tag not in records:
            raise UsageError(
                f"stop.metric: the run logs no {self.tag}.{nearest(self.tag, metrics)} "
                f"The tags: {', '.join(sorted(metrics))}."
            )
        is_over = self.tag in metrics and state.round > 0
        is_over = is_over and self._is_over(state.round, metrics[self.tag], records[self.tag][0])
        return replace(state, records=records, best=best, has_stopped=state.has_stopped or is_over)

    def rebased(self, stored: dict[str, Any], history: History) -> dict[str, Any]:
        """A branch's stored state, or an earlier release's, with the records of its history."""
        records: dict[str, tuple[int, float]] = {}
        for row in history:
            records = self._with_row(records, row["round"], row)
        wanted = records.get(self.best_tag, [None])[0]
        now = {key: stored[key] for key in ("round", "weights", "buffers")}
        known = [own for own in (stored.get("best"), now) if own and own["round"] == wanted]
        best = known[0] if known and self._keeps_best else None
        return stored | {"records": records, "best": best, "has_stopped": False}

    def _with_row(
        self, records: dict[str, tuple[int, float]], round: int, row: Mapping[str, float]
    ) -> dict[str, tuple[int, float]]:
        records = dict(records)
        for tag in sorted({self.tag, self.best_tag} & row.keys()):
            if tag not in records or self._sign(tag) * row[tag] > self._sign(tag) * records[tag][1]:
                records[tag] = round, row[tag]
        return records

    def _is_over(self, round: int, value: float, best_round: int) -> bool:
        patience, target, sign = self._config.patience, self._config.target, self._sign(self.tag)
        is_reached = target is not None and sign * value >= sign * target
        is_behind = sign * value < sign * self._bars.get(round, value)
        return is_reached or is_behind or (patience is not None and round - best_round >= patience)

    def _sign(self, tag: str) -> int:
        return -1 if lower_is_better(tag, self._directions) else 1


def _by_round(bars: list) -> dict[int, float]:
    try:
        return {int(round): float(value) for round, value in bars}
    except (TypeError, ValueError):
        raise UsageError("stop.bars takes pairs of a round and a value: [[10,0.5]].") from None
