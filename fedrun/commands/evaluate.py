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
    subsets = {_WHOLE_FILE: result.whole} | {k or "(empty)": v for k, v in result.by_value.items()}
    bins, remarks = result.whole.reliability, _remarks(request, result)
    if plot and bins is None:
        raise UsageError("--plot draws a classifier's calibration, and this run has none.")

    if form == "csv":
        formats.print_csv(_csv(subsets, request.by, numbers), remarks)
    elif form == "html":
        sections = [html.Section("Scores", tables=[_table(subsets, request.by, numbers, remarks)])]
        if bins is not None:
            figure = plot_reliability({"model": bins}, "")
            picture = html.Picture.of_figure("accuracy against confidence", figure)
            sections.append(html.Section("Calibration", "", [_calibration(bins)], [picture]))
        sections.append(
            html.Section("Warnings", "" if warnings else "There are none.", items=warnings)
        )
        print(html.page(request.file.name, f"Scored by {request.run.resolve().name}.", sections))
    else:
        formats.print_table(_table(subsets, request.by, numbers, remarks), form)
        if bins is not None and form != "latex":
            print()
            formats.print_table(_calibration(bins), form)
    if plot and bins is not None:
        drawing.write(plot_reliability({"model": bins}, "Reliability"), plot)


def _csv(subsets: dict[str, Subset], by: str | None, numbers: NumberFormat) -> list[list[object]]:
    header = ["metric", *Estimate._fields]
    lines: list[list[object]] = [[f"by_{by}" if by in header else by, *header]]
    for value, subset in subsets.items():
        for name, estimate in subset.estimates.items():
            lines.append([value, name, *(numbers.number(name, x) for x in estimate)])
    return lines if by else [line[1:] for line in lines]


def _table(
    subsets: dict[str, Subset], by: str | None, numbers: NumberFormat, remarks: list[str]
) -> Table:
    def text(name: str, subset: Subset) -> str:
        if name not in subset.estimates:
            return "-"
        value, low, high = subset.estimates[name]
        spec, factor = numbers.spec(name, max(abs(value), high or 0)), numbers.factor(name)
        if name == "threshold":  # Rounded up, it could miss the wanted sensitivity.
            step = Decimal(f"{value * factor:{spec}}")
            value = float(Decimal(value * factor).quantize(step, ROUND_FLOOR)) / factor
        if low is None or high is None:
            return f"{value * factor:{spec}}"
        return f"{value * factor:{spec}} [{low * factor:{spec}}, {high * factor:{spec}}]"

    titles = [f"{by}={value}" for value in list(subsets)[1:]]
    rows = [
        [numbers.with_unit(name, name), *(text(name, subset) for subset in subsets.values())]
        for name in subsets[_WHOLE_FILE].estimates
    ]
    sizes = ["rows", *(f"{subset.rows:,}" for subset in subsets.values())]
    first = "all rows" if by else "value [95% interval]"
    return Table(["metric", first, *titles], rows, (), remarks, [sizes], label_columns=1)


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
        f"{whole.units:,} {result.unit_noun}. They leave out the chance in training."
    ]
    if "threshold" in whole.estimates:
        remarks.append(
            f"The positive class is {result.positive}. The threshold is the highest of its "
            f"probability that gives a sensitivity of {request.sensitivity:g} on these rows."
        )
    estimates = [
        x for subset in [whole, *result.by_value.values()] for x in subset.estimates.values()
    ]
    if any(estimate.low == estimate.high for estimate in estimates):
        remarks.append(
            "Where an interval is missing or has no width, the rows are too few for one."
        )
    return remarks
