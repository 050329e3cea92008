"""Each method's best settings by validation, and whether the seeds support a winner."""

import shlex
import warnings
from collections.abc import Collection, Iterator, Sequence

from fedrun.config import values
from fedrun.report.groups import Group
from fedrun.report.summary import Row, validation_tag
from fedrun.support.tags import is_cost, metric_of

LEVEL = 0.05
_ROUNDING = 1e-5  # Scores that vary by less than this part of their size vary by rounding alone.


def contests(rows: Sequence[Row]) -> list[list[Row]]:
    """Each method's rows, the best first. Settings that broke a seed do not compete."""
    alike = [row for row in rows if metric_of(row.metric) == metric_of(rows[0].metric)]
    scored = [row for row in alike if row.validation is not None and row.is_sound]
    scored.sort(key=lambda row: -row.sign(validation_tag(row.metric)) * (row.validation or 0))
    found: dict[tuple, list[Row]] = {}
    for row in scored:
        found.setdefault((*method_of(row.group), "personal/" in row.metric), []).append(row)
    return list(found.values())


def method_of(group: Group) -> tuple:
    return group.settings["method"], group.problem, getattr(group.runs[0].tuned, "row", None)


def best_line(row: Row) -> str:
    counted, listed = len(row.group.counted), len(row.group.runs)
    score = f"{row.validation:.4g}" + f", from {counted} of {listed} runs" * (counted < listed)
    return f"Best by {validation_tag(row.metric)} ({score}): {_command(row.group)}"


def edges(best: Group, groups: Sequence[Group]) -> Iterator[str]:
    """Where a wider search might do better."""
    method, tuned = best.settings["method"], best.runs[0].tuned
    if tuned:
        yield from (f"The best of {tuned.row}: {edge}. Widen it." for edge in tuned.edges)
    rivals = [group for group in groups if method_of(group) == method_of(best)]
    for key, value in best.settings.items():
        tried = {group.settings[key] for group in rivals if key in group.settings}
        if len(tried) > 1 and key != "rounds" and all(type(own) in (int, float) for own in tried):
            setting = values.known().get(key)
            if value in (min(tried), max(tried)) and not (setting and setting.is_limit(value)):
                yield (
                    f"The best of {method}: {key}={value} is at the edge of what was tried, "
                    f"{min(tried):g} to {max(tried):g}. Widen it."
                )


def can_be_tested(rows: Sequence[Row]) -> bool:
    """Seeds that change no score repeat one run, and say nothing about chance.

    A cost, such as the bytes sent, needs no such evidence.
    """
    rows = [row for row in rows if row.mean is not None]
    if len(rows) < 2 or min(row.runs for row in rows) < 2:
        return False
    return any(is_cost(row.metric) or _varies(row.by_seed.values(), row) for row in rows)


def winner(rows: Sequence[Row]) -> tuple[Row, str] | None:
    """The row that beats each other one, and the test that says so.

    It must pass every comparison, so their number needs no correction.
    """
    if not can_be_tested(rows):
        return None
    rows = [row for row in rows if row.mean is not None]
    best = max(rows, key=lambda row: row.sign(row.metric) * (row.mean or 0))
    is_paired = all(row.by_seed.keys() == best.by_seed.keys() for row in rows)
    is_ahead = all(_differ(best, row, is_paired) for row in rows if row is not best)
    test = f"{'paired' if is_paired else 'Welch'} t-test over seeds, p < {LEVEL}"
    return (best, test) if is_ahead and best.is_sound else None


def _differ(first: Row, second: Row, is_paired: bool) -> bool:
    """A t-test divides by the spread, so without one it would call any gap significant."""
    from scipy import stats

    if f"{first.mean:.4g}" == f"{second.mean:.4g}":  # as the table shows them
        return False
    a, b = ([row.by_seed[seeds] for seeds in sorted(row.by_seed)] for row in (first, second))
    samples = [[x - y for x, y in zip(a, b, strict=True)]] if is_paired else [a, b]
    if not any(_varies(sample, first) for sample in samples):
        return is_cost(first.metric)
    with warnings.catch_warnings(action="ignore"):  # of a sample that hardly varies
        test = stats.ttest_rel(a, b) if is_paired else stats.ttest_ind(a, b, equal_var=False)
    return bool(test.pvalue < LEVEL)


def _varies(sample: Collection[float], row: Row) -> bool:
    return max(sample) - min(sample) > _ROUNDING * abs(row.mean or 0)


def _command(group: Group) -> str:
    """It repeats the group's runs, or the first if each has its own typed split."""
    job, seeds = group.counted[0].job, [run.seeds for run in group.counted]
    lines = [line for line in job.overrides if values.key_of(line) not in ("seed", "name")]
    has_splits = "partition.seed" in map(values.key_of, lines) and len({s[1] for s in seeds}) > 1
    chosen = [str(seed) for seed, _ in seeds[: 1 if has_splits else None]]
    flags = ["-m"] * (len(chosen) > 1) + list(job.flags)
    return shlex.join(["fedrun", *flags, *lines, f"seed={','.join(chosen)}"])
