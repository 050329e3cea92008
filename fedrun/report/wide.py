"""report --wide: a row for each method and a column for each metric, as in a paper."""

from collections.abc import Sequence

from fedrun.report.best import LEVEL, can_be_tested, winner
from fedrun.report.footnotes import Footnotes
from fedrun.report.summary import Row
from fedrun.report.tables import extra_columns, laid_out, spread, varied_keys, whole_notes
from fedrun.support.spreadsheet import as_csv
from fedrun.support.tags import in_words


def render(
    form: str, rows: Sequence[Row], target: float | None, x: str | None, remarks: list[str]
) -> str:
    by_group: dict[int, dict[str, Row]] = {}
    for row in rows:
        by_group.setdefault(id(row.group), {})[row.metric] = row
    lines, tags = list(by_group.values()), list(dict.fromkeys(row.metric for row in rows))
    firsts = [next(iter(line.values())) for line in lines]
    keys = varied_keys(firsts)
    varied = [[row.group.varied.get(key, "") for key in keys] for row in firsts]

    rivals: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        rivals.setdefault((row.metric, row.group.problem), []).append(row)
    tests = {id(row): test for row, test in filter(None, map(winner, rivals.values()))}

    if form == "csv":
        header = [*keys, *(f"{tag} {part}" for tag in tags for part in ("mean", "std", "wins"))]
        body = [
            [
                *own,
                *(n for tag in tags for n in _numbers(line.get(tag), tests)),
                first.runs,
                whole_notes(first),
            ]
            for own, line, first in zip(varied, lines, firsts, strict=True)
        ]
        return as_csv([[*header, "runs", "notes"], *body]).removesuffix("\n")

    footnotes = Footnotes(row.group for row in firsts)
    extra = {"runs": [str(row.runs) for row in firsts]}
    extra |= extra_columns(firsts, target, x, footnotes)
    names = [*keys, *tags]
    cells = [[*(map(in_words, names) if form == "latex" else names), *extra]]
    marked = set()
    for number, (own, line) in enumerate(zip(varied, lines, strict=True)):
        scores = [spread(line[tag].mean, line[tag].std) if tag in line else "-" for tag in tags]
        cells.append([*own, *scores, *(column[number] for column in extra.values())])
        marked |= {(number + 1, names.index(tag)) for tag in line if id(line[tag]) in tests}
    mark = "*" if form == "table" else "Bold"
    if tests:
        legend = f"{mark}: ahead of each other method ({' or '.join(sorted({*tests.values()}))})."
    elif any(map(can_be_tested, rivals.values())):
        legend = f"No method is ahead of all others (t-test over seeds, p < {LEVEL})."
    else:
        legend = "Not tested: that takes several methods on one problem, and seeds that matter."
    footer = [legend, *footnotes.lines] if len(lines) > 1 else footnotes.lines
    table = laid_out(form, cells, remarks, footer, marked)
    return _within_the_line(table) if form == "latex" else table


def _within_the_line(latex: str) -> str:
    comments, begin, rest = latex.partition("\n\\begin{tabular}")
    opening = [
        r"% With \usepackage{graphicx}, it shrinks to the width of the line.",
        r"\providecommand{\resizebox}[3]{#3}%",
        r"\noindent\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
    ]
    return "\n".join([comments, *opening]) + f"{begin}{rest}}}"


def _numbers(row: Row | None, tests: dict[int, str]) -> list:
    return [row.mean, row.std, int(id(row) in tests)] if row else [None] * 3
