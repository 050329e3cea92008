"""Build a report's plain table, which has a row for each group of runs and each metric."""

from collections.abc import Sequence

from fedrun.report.footnotes import Footnotes
from fedrun.report.groups import Group
from fedrun.report.numbers import NumberFormat
from fedrun.report.summary import Summary, mean_or_none, validation_tag
from fedrun.report.table import Table
from fedrun.support.console import size


def long_table(rows: list[Summary], numbers: NumberFormat, remarks: list[str]) -> Table:
    metric = rows[0].metric
    has_one_metric = all(row.metric == metric for row in rows)
    keys = varied_keys([row.group for row in rows])
    columns = {key: [row.group.varied.get(key, "") for row in rows] for key in keys}
    if not has_one_metric:
        columns["metric"] = [numbers.with_unit(row.metric, row.metric) for row in rows]
    title = numbers.with_unit(metric, metric) if has_one_metric else "mean ± std"
    columns[title] = [numbers.text(row.metric, row.mean, row.std) for row in rows]
    columns["runs"] = [str(row.run_count) for row in rows]
    if any(row.validation is not None for row in rows) and not metric.startswith("val/"):
        title = validation_tag(metric) if has_one_metric else "validation"
        columns[title] = [numbers.text(validation_tag(row.metric), row.validation) for row in rows]
    footnotes = Footnotes(text for row in rows for text in row.group.warnings)
    columns |= target_and_x_columns(rows, numbers) | notes_column(rows, footnotes)
    return Table(list(columns), zip(*columns.values(), strict=True), footnotes.lines, remarks)


def long_csv(rows: list[Summary], numbers: NumberFormat) -> list[list[object]]:
    keys = varied_keys([row.group for row in rows])
    records = []
    for row in rows:
        record: dict[str, object] = {key: row.group.varied.get(key) for key in keys}
        record["metric"] = row.metric
        record["mean"] = numbers.number(row.metric, row.mean)
        record["std"] = numbers.number(row.metric, row.std)
        record["runs"] = row.run_count
        record["validation"] = numbers.number(validation_tag(row.metric), row.validation)
        if row.target is not None:
            record["rounds_to_target"] = mean_or_none(row.rounds_to_target)
            record["reached"] = len(row.rounds_to_target)
        record["notes"] = csv_notes(row)
        if row.x_tag:
            record[row.x_tag] = row.x
        records.append(record)
    return [list(records[0]), *(list(record.values()) for record in records)]


def varied_keys(groups: Sequence[Group]) -> list[str]:
    return list(dict.fromkeys(key for group in groups for key in group.varied))


def target_and_x_columns(rows: list[Summary], numbers: NumberFormat) -> dict[str, list[str]]:
    """Return the columns that --x and --target add."""
    columns = {}
    if x := rows[0].x_tag:
        is_size = x.endswith("_bytes")
        texts = [size(row.x) if row.x and is_size else numbers.text(x, row.x) for row in rows]
        columns[numbers.with_unit(x, x)] = texts
    if (target := rows[0].target) is not None:
        factor = numbers.factor(rows[0].metric)
        title = f"rounds to {target * factor:g}{'%' if factor > 1 else ''}"
        columns[title] = list(map(_format_rounds_to_target, rows))
    return columns


def notes_column(rows: list[Summary], footnotes: Footnotes) -> dict[str, list[str]]:
    texts = ([*row.notes, footnotes.reference(row.group.warnings)] for row in rows)
    notes = ["; ".join(filter(None, of_row)) for of_row in texts]
    return {"notes": notes} if any(notes) else {}


def csv_notes(row: Summary) -> str:
    return "; ".join([*row.notes, *row.group.warnings])


def _format_rounds_to_target(row: Summary) -> str:
    reached = len(row.rounds_to_target)
    if not reached:
        return "not reached" if row.run_count else "-"
    mean = f"{mean_or_none(row.rounds_to_target):.1f}"
    return f"{mean} ({reached} of {row.run_count})" if reached < row.run_count else mean
