"""Choose each method's best settings by validation, and test whether one method beats the rest."""

import shlex
import warnings
from collections.abc import Collection, Iterator, Sequence

from fedrun.config import values
from fedrun.report.groups import Group
from fedrun.report.summary import Summary, validation_tag
from fedrun.support.tags import is_cost, metric_of

SIGNIFICANCE_LEVEL = 0.05
_ROUNDING = 1e-5  # Scores that vary by less than this fraction of their mean count as constant.


def best_by_validation(summaries: Sequence[Summary]) -> list[Summary]:
    """Return each method's best summary by the first metric. Skip those with a failed run."""
    rows = [row for row in summaries if metric_of(row.metric) == metric_of(summaries[0].metric)]
    rows = [row for row in rows if row.validation is not None and not row.has_failed_run]
    rows.sort(key=lambda row: -row.sign(validation_tag(row.metric)) * (row.validation or 0))
    best: dict[tuple, Summary] = {}
    for row in rows:  # Global and personal scores each get a winner.
        best.setdefault((row.group.method_key, "personal/" in row.metric), row)
    return list(best.values())


def describe_best(best: Summary) -> str:
    runs = best.group.counted_runs
    job = runs[0].job
    seeds, data_seeds = zip(*(run.seeds for run in runs), strict=True)
    overrides = [line for line in job.overrides if values.key_of(line) not in ("seed", "name")]
    if "partition.seed" in map(values.key_of, overrides) and len(set(data_seeds)) > 1:
        seeds = seeds[:1]  # One command cannot pair each seed with a different partition.seed.
    flags = ["-m", *job.flags] if len(seeds) > 1 else job.flags
    command = shlex.join(["fedrun", *flags, *overrides, f"seed={','.join(map(str, seeds))}"])

    score = f"{best.validation:.4g}"
    if len(runs) < len(best.group.runs):
        score += f", from {len(runs)} of {len(best.group.runs)} runs"
    return f"Best by {validation_tag(best.metric)} ({score}): {command}"


def edge_warnings(best: Group, groups: Sequence[Group]) -> Iterator[str]:
    for edge in best.runs[0].edges:
        yield f"The best of {best.runs[0].tuned_method}: {edge}. Widen it."
    rivals = [group for group in groups if group.method_key == best.method_key]
    for key, value in best.settings.items():
        tried = [group.settings[key] for group in rivals if key in group.settings]
        if key != "rounds" and set(map(type, tried)) <= {int, float} and len(set(tried)) > 1:
            setting = values.all_settings().get(key)
            low, high = min(tried), max(tried)
            if value in (low, high) and not (setting and setting.is_limit(value)):
                edge = f"{key}={value} is at the edge of what was tried, {low:g} to {high:g}"
                yield f"The best of {best.settings['method']}: {edge}. Widen it."


def can_be_tested(summaries: Sequence[Summary]) -> bool:
    """Return whether there are several methods, each with several seeds, for a t-test.

    The seeds must also change some score, unless the metric is a cost such as the bytes sent.
    """
    rows = [row for row in summaries if row.mean is not None]
    if len(rows) < 2 or min(row.run_count for row in rows) < 2:
        return False
    return any(is_cost(row.metric) or _varies(row.by_seed.values(), row.mean) for row in rows)


def significant_winner(summaries: Sequence[Summary]) -> tuple[Summary, str] | None:
    """Return the summary that significantly beats every other one, and the name of the test."""
    if not can_be_tested(summaries) or any(row.is_pending for row in summaries):
        return None
    rows = [row for row in summaries if row.mean is not None]
    best = max(rows, key=lambda row: row.sign(row.metric) * (row.mean or 0))
    is_paired = all(row.by_seed.keys() == best.by_seed.keys() for row in rows)
    # The winner must pass every test, so no correction for multiple comparisons is needed.
    is_ahead = all(_is_significant(best, row, is_paired) for row in rows if row is not best)
    test = f"{'paired' if is_paired else 'Welch'} t-test over seeds, p < {SIGNIFICANCE_LEVEL}"
    return (best, test) if is_ahead and not best.has_failed_run else None


def _is_significant(first: Summary, second: Summary, is_paired: bool) -> bool:
    from scipy import stats

    if f"{first.mean:.4g}" == f"{second.mean:.4g}":  # The table shows them as equal.
        return False
    a, b = ([row.by_seed[seeds] for seeds in sorted(row.by_seed)] for row in (first, second))
    samples = [[x - y for x, y in zip(a, b, strict=True)]] if is_paired else [a, b]
    # A t-test divides by the deviation, so for constant samples it would call any gap significant.
    if not any(_varies(sample, first.mean) for sample in samples):
        return is_cost(first.metric)
    with warnings.catch_warnings(action="ignore"):  # SciPy warns of nearly constant samples.
        test = stats.ttest_rel(a, b) if is_paired else stats.ttest_ind(a, b, equal_var=False)
    return bool(test.pvalue < SIGNIFICANCE_LEVEL)


def _varies(sample: Collection[float], mean: float | None) -> bool:
    return max(sample) - min(sample) > _ROUNDING * abs(mean or 0)
