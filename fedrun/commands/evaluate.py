"""`fedrun evaluate` prints a stored run's scores on a labelled file, with their intervals."""

from decimal import ROUND_FLOOR, Decimal
from pathlib import Path

import numpy as np

from fedrun.analysis.figures import plot_reliability
from fedrun.errors import UsageError
from fedrun.evaluation.bootstrap import Estimate
from fedrun.evaluation.evaluate import Evaluation, Request, Subset, evaluate
from fedrun.report import drawing, formats, html
from fedrun.report.numbers import NumberFormat, check_digits, is_share
from fedrun.report.options import check_plot_path
from fedrun.report.table import Table
from fedrun.support import console

_WHOLE_FILE = "(all)"


def print_evaluation(
    request: Request, form: str, percent: bool, digits: int | None, plot: Path | None
) -> None:
    check_digits(digits)
    check_plot_path(plot)
    with console.quiet(), console.collected_warnings() as warnings:  # Only the table is printed.
        result = evaluate(request)
    values = {name: estimate.value for name, estimate in result.whole.estimates.items()}
    shares = [name for name, value in values.items() if is_share(f"test/{name}", [value], {})]
    numbers = NumberFormat(digits, shares if percent else ())
    bins, remarks = result.whole.reliability, _remarks(request, result)
    if plot and bins is None:
        raise UsageError("--plot draws a classifier's calibration, and this run has none.")

    if form == "csv":
        formats.print_csv(_csv(result, request.by, numbers), remarks)
    elif form == "html":
        sections = [html.Section("Scores", tables=[_table(result, request.by, numbers, remarks)])]
        if bins is not None:
            figure = plot_reliability({"model": bins}, "")
            picture = html.Picture.of_figure("accuracy against confidence", figure)
            sections.append(html.Section("Calibration", "", [_calibration(bins)], [picture]))
        sections.append(
            html.Section("Warnings", "" if warnings else "There are none.", items=warnings)
        )
        print(html.page(request.file.name, f"Scored by {request.run.resolve().name}.", sections))
    else:
        formats.print_table(_table(result, request.by, numbers, remarks), form)
        if bins is not None and form != "latex":
            print()
            formats.print_table(_calibration(bins), form)
    if plot and bins is not None:
        drawing.write(plot_reliability({"model": bins}, "Reliability"), plot)


def _csv(result: Evaluation, by: str | None, numbers: NumberFormat) -> list[list[object]]:
    header = ["metric", *Estimate._fields]
    lines: list[list[object]] = [[f"by_{by}" if by in header else by, *header]]
    for title, subset in [(_WHOLE_FILE, result.whole), *result.by_value.items()]:
        for name, (value, low, high) in subset.estimates.items():
            if name == "threshold" and numbers.digits is not None:
                value = _round_down(value, numbers.factor(name), f".{numbers.digits}f")
            lines.append([title, name, *(numbers.number(name, x) for x in (value, low, high))])
    return lines if by else [line[1:] for line in lines]


def _table(result: Evaluation, by: str | None, numbers: NumberFormat, remarks: list[str]) -> Table:
    def text(name: str, subset: Subset) -> str:
        if name not in subset.estimates:
            return "-"
        value, low, high = subset.estimates[name]
        spec, factor = numbers.spec(name, max(abs(value), high or 0)), numbers.factor(name)
        if name == "threshold":
            value = _round_down(value, factor, spec)
        if low is None or high is None:
            return f"{value * factor:{spec}}"
        return f"{value * factor:{spec}} [{low * factor:{spec}}, {high * factor:{spec}}]"

    subsets = [result.whole, *result.by_value.values()]
    rows = [
        [numbers.with_unit(name, name), *(text(name, subset) for subset in subsets)]
        for name in result.whole.estimates
    ]
    titles = ["all rows" if by else "value [95% interval]", *(f"{by}={x}" for x in result.by_value)]
    sizes = ["rows", *(f"{subset.rows:,}" for subset in subsets)]
    return Table(["metric", *titles], rows, (), remarks, [sizes], label_columns=1)


def _round_down(threshold: float, factor: int, spec: str) -> float:
    """A threshold that is rounded up could miss the wanted sensitivity."""
    nearest = Decimal(f"{threshold * factor:{spec}}")
    return float(Decimal(threshold * factor).quantize(nearest, ROUND_FLOOR)) / factor


def _calibration(bins: np.ndarray) -> Table:
    cells = []
    for number, (rows, confidence, hits) in enumerate(bins):
        if rows:
            span = f"{number / len(bins):.2f} to {(number + 1) / len(bins):.2f}"
            cells.append([span, f"{rows:,.0f}", f"{confidence / rows:.3f}", f"{hits / rows:.3f}"])
    remark = "Rows are binned by their highest probability. If calibrated, it equals the accuracy."
    return Table(["confidence", "rows", "mean confidence", "accuracy"], cells, (), [remark])


def _remarks(request: Request, result: Evaluation) -> list[str]:
    whole = result.whole
    remarks = [
        f"The 95% intervals are from {request.resamples:,} bootstrap resamples of the "
        f"{whole.units:,} {result.unit_noun}. They do not cover the variation between runs."
    ]
    if "threshold" in whole.estimates:
        remarks += [
            f"The positive class is {result.positive}. Sensitivity, specificity and precision are "
            "at a probability of 0.5. The Brier score sums over both classes.",
            "Call a row positive if its probability is at least the threshold. That is the highest "
            f"one that finds {request.sensitivity * 100:g}% of this file's positive rows.",
        ]
    subsets = [whole, *result.by_value.values()]
    if any(x.low == x.high for subset in subsets for x in subset.estimates.values()):
        remarks.append("An interval that is missing or has no width does not mean certainty.")
    return remarks
