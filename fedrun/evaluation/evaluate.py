"""Score a labelled file: read it as the run's data was read, run the model, and resample."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedrun.data.examples import Examples
from fedrun.data.io.cache import hash_files
from fedrun.data.new_rows import read_new_rows
from fedrun.data.prepare.sequences import with_next_tokens
from fedrun.data.readers.masks import mask_of
from fedrun.errors import UsageError
from fedrun.evaluation import bootstrap, labels
from fedrun.evaluation.bootstrap import Estimate
from fedrun.evaluation.columns import NO_UNIT, Columns
from fedrun.evaluation.scoring import Scorer
from fedrun.evaluation.totals import BlockTotals
from fedrun.evaluation.two_classes import TwoClasses
from fedrun.runs import corrections, new_inputs
from fedrun.runs.stored_run import StoredRun
from fedrun.support import console

MAX_RESAMPLES = 100_000
_MAX_SUBSETS = 100
_FEW_UNITS = 20
_SETTINGS = (*new_inputs.READING_SETTINGS, "label", "event", "client", "group", "time")


@dataclass(frozen=True)
class Request:
    """The arguments of `fedrun evaluate` that decide its numbers."""

    run: Path
    file: Path
    settings: Sequence[str] = ()
    client: str | None = None
    best: bool = False
    by: str | None = None
    sensitivity: float = 0.9
    resamples: int = 2000


class Subset(NamedTuple):
    """The scores of the whole file, or of the rows that have one value in the column of --by."""

    rows: int
    units: int
    estimates: dict[str, Estimate]
    reliability: np.ndarray | None  # for each bin: its rows, and their sums of confidence and hits
    cutoff: float  # the logit of the threshold, or NaN if there is none


class Evaluation(NamedTuple):
    whole: Subset
    by_value: dict[str, Subset]
    unit_noun: str
    positive: str  # the labels of the second class


class _Labelled(NamedTuple):
    x: Any  # all prepared inputs
    positions: np.ndarray  # of the examples that have a target, in x
    y: Any  # those examples' targets
    rows: np.ndarray  # their rows in the file, of which a long text's examples share one


def evaluate(request: Request) -> Evaluation:
    if not 0 < request.sensitivity <= 1:
        raise UsageError(f"--sensitivity {request.sensitivity:g} must be above 0 and at most 1.")
    if not 100 <= request.resamples <= MAX_RESAMPLES:
        raise UsageError(f"--resamples {request.resamples} must be from 100 to {MAX_RESAMPLES:,}.")
    options = new_inputs.data_options("evaluate", request.settings, _SETTINGS)
    trained, file = StoredRun(request.run), request.file
    corrections.warn_of_faults(corrections.find_faults(request.run, trained.record))
    preparation, config = trained.preparation, trained.settings.data
    if config.binary and config.positive:
        raise UsageError(
            "evaluate cannot tell this run's positive labels. Train without data.binary."
        )
    read = read_new_rows(file, config, options, preparation, trained.site_of(request.client))
    columns = Columns(file, read, config, options, preparation)
    _warn_of_training_rows(trained, file)
    units, values = columns.units(), _values_of_by(columns, request.by)
    scorer = Scorer(trained, request.best)
    labelled = _label(columns, takes_any_targets=scorer.task.kind == "any")
    new_inputs.check_token_ids(trained, labelled.x, file)

    owners = new_inputs.find_owners(trained, read, request.client)
    is_scored = _find_scored_rows(columns, labelled.rows, owners, units.of_row)

    def score(is_chosen: np.ndarray, cutoff: float | None) -> Subset:
        chosen = np.flatnonzero(is_chosen[labelled.rows])
        rows, rng = labelled.rows[chosen], np.random.default_rng(0)
        blocks = bootstrap.deal_into_blocks(units.of_row[rows], rng)
        x, positions, y = labelled.x, labelled.positions[chosen], labelled.y[chosen]
        totals = BlockTotals(scorer.tallies(x, y, positions, owners[rows], blocks))
        counts = totals.of_all_rows()[1]
        two_classes = TwoClasses(counts, request.sensitivity, cutoff)
        found = bootstrap.estimate(totals, scorer.task, two_classes, request.resamples, rng)
        return Subset(
            len(np.unique(rows)),
            len(np.unique(units.of_row[rows])),
            {name: value for name, value in found.items() if name not in scorer.batch_dependent},
            counts["reliability"].numpy() if "reliability" in counts else None,
            two_classes.cutoff,
        )

    whole = score(is_scored, cutoff=None)
    distinct = [] if values is None else sorted(set(values[is_scored]), key=_numbers_first)
    by_value = {value: score(is_scored & (values == value), whole.cutoff) for value in distinct}
    for name in sorted(scorer.batch_dependent):
        console.warn(f"{name} depends on which rows share a batch, so it is left out.", "note")
    if (fewest := min(subset.units for subset in [whole, *by_value.values()])) < _FEW_UNITS:
        console.warn(f"Intervals from as few as {fewest} {units.noun} are often too narrow.")
    positive = preparation.positive or (preparation.labels or [])[1:2]
    return Evaluation(whole, by_value, units.noun, ", ".join(map(str, positive)))


def _label(columns: Columns, takes_any_targets: bool) -> _Labelled:
    """Prepare the file's inputs, and pair them with their targets."""
    preparation, examples = columns.preparation, columns.rows.examples
    if preparation.task != "next_token":
        rows, y = labels.read_labels(columns, takes_any_targets)
        return _Labelled(preparation.transform(examples).x, rows, y, rows)

    # Tokens are their own targets. Rows may be cut up or left out, so `group` holds their numbers.
    count, saved = len(columns.rows), labels.saved_labels(columns)
    no_targets = np.empty((count, 0))
    examples = Examples(examples.x, no_targets, group=np.arange(count))
    if preparation.tokenizer:
        examples = preparation.transform(examples)
    elif isinstance(examples.x, np.ndarray) and preparation.tokens:
        examples = replace(examples, y=no_targets if saved is None else saved)
        examples = with_next_tokens(examples, preparation.tokens.padding, suffix="")
    else:
        if saved is None or len(saved) != count:
            raise UsageError(f"{columns.path} needs y, with the target of each position of x.")
        return _Labelled(examples.x, np.arange(count), saved, np.arange(count))
    return _Labelled(examples.x, np.arange(len(examples)), examples.y, np.asarray(examples.group))


def _find_scored_rows(
    columns: Columns, labelled: np.ndarray, owners: np.ndarray, units: np.ndarray
) -> np.ndarray:
    """Return a mask of the rows that can be scored, and warn of the others."""
    is_kept = np.ones(len(owners), bool)
    has_label = np.isin(np.arange(len(owners)), labelled)
    if columns.config.mask and (paths := columns.rows.image_paths):  # A mask is no example.
        masks = {mask_of(path, columns.config.mask) for path in paths}
        is_kept = np.array([path.resolve() not in masks for path in paths])
    needs = {
        "come before the end of their series' first window": columns.rows.has_window,
        "have no label": has_label,
        "name no client (--client chooses one for all)": owners != "",
        "name no group": units != NO_UNIT,
    }
    for fault, is_met in needs.items():
        if is_met is not None and (count := np.count_nonzero(is_kept & ~is_met)):
            is_kept = is_kept & is_met
            if not is_kept.any():
                raise UsageError(f"All rows of {columns.path} {fault}.")
            console.warn(f"{columns.path}: {count:,} rows {fault}, and are left out.")
    return is_kept


def _values_of_by(columns: Columns, name: str | None) -> np.ndarray | None:
    if name is None:
        return None
    values = columns.texts(name, "--by")
    if (count := len(set(values))) > _MAX_SUBSETS:
        raise UsageError(
            f"--by {name} has {count:,} different values, and may have {_MAX_SUBSETS}."
        )
    return values


def _numbers_first(text: str) -> tuple[bool, int, str]:
    return not text.isdecimal(), int(text) if text.isdecimal() else 0, text


def _warn_of_training_rows(trained: StoredRun, file: Path) -> None:
    if not trained.settings.data.path:
        return
    data = Path(trained.settings.data.path).resolve()
    is_copy = file.is_file() and hash_files([file]) == trained.record.get("file")
    if is_copy or file.resolve().is_relative_to(data) or data.is_relative_to(file.resolve()):
        console.warn(
            f"{file} belongs to the run's own data. If the model has trained on some of these "
            "rows, the scores are too good."
        )
