"""Build the tables that papers print, with a row for each method and the best score marked."""

from collections.abc import Callable, Sequence
from itertools import chain

from fedrun.report import labels, tables, titles
from fedrun.report.best import SIGNIFICANCE_LEVEL, can_be_tested, significant_winner
from fedrun.report.footnotes import Footnotes
from fedrun.report.groups import Group
from fedrun.report.metrics import Metric
from fedrun.report.numbers import NumberFormat
from fedrun.report.summary import Summary
from fedrun.report.table import Cell, Table
from fedrun.support.tags import format_label, is_personal

_PERSONAL_MARK = "†"
_Row = dict[titles.Place, Group]


class Comparison:
    """Builds a table with a row for each method and a column for each metric.

    `keys` are the settings of --columns. With "data", the columns are repeated for each data set.
    """

    def __init__(
        self,
        groups: list[Group],
        keys: Sequence[str],
        metrics: list[Metric],
        summarise: Callable[[Group, str], Summary],
        numbers: NumberFormat,
        form: str,
    ) -> None:
        self._keys, self._metrics, self._numbers = keys, metrics, numbers
        self._summarise, self._form = summarise, form
        self._is_printed = form in ("latex", "html")
        self._by_place: dict[titles.Place, list[Group]] = {(): groups}
        if keys:
            self._by_place = labels.split_by(groups, keys, self._is_printed)
        self._groups = [group for column in self._by_place.values() for group in column]
        self._label_keys = tables.varied_keys(self._groups)
        self._rows = _arrange_in_rows(self._by_place)
        self._hidden_conditions, self._hidden_settings = self._find_hidden_keys(groups)

        self._scores = {(g, m): summarise(g, m.tag_of(g)) for g in self._groups for m in metrics}
        self._rivals: dict[tuple, list[Summary]] = {}
        for place, column in self._by_place.items():
            for group, metric in [(group, metric) for group in column for metric in metrics]:
                score = self._scores[group, metric]
                contest = place, metric, group.contest, score.lacks_test_rows
                self._rivals.setdefault(contest, []).append(score)
        self._winners = dict(filter(None, map(significant_winner, self._rivals.values())))

    @property
    def cautions(self) -> list[str]:
        """The sentences that a reader needs in order to compare the scores."""
        cautions = []
        if keys := ", ".join(self._hidden_conditions):
            cautions.append(f"The columns also differ in {keys}.")
        by_column = map(labels.unshown_conditions, self._by_place.values())
        if keys := ", ".join(dict.fromkeys(chain.from_iterable(by_column))):
            cautions.append(f"The methods differ in {keys}, so they did not solve one problem.")
        return cautions

    @property
    def remarks(self) -> list[str]:
        remarks = []
        if keys := ", ".join(self._hidden_settings):
            remarks.append(
                f"The cells also differ in {keys}. A report without --columns shows how."
            )
        conventions = {group.settings.get("partition.convention") for group in self._groups}
        conventions.discard(None)
        if "partition.alpha" in self._keys and len(conventions) == 1:  # Papers differ in this.
            remarks.append(
                f"α is the Dirichlet parameter, with partition.convention={conventions.pop()}."
            )
        return remarks

    def table(self, averaging: str, cautions: list[str], remarks: list[str]) -> Table:
        """`averaging` is a sentence that says what the numbers are. The `cautions` stay visible."""
        if self._keys:
            columns, footer = self._columns_by_place(averaging)
            remarks = [*self.remarks, *remarks]
        else:
            columns, footer = self._columns_by_metric()
            remarks = [averaging, *remarks]
        header = [*map(self._title, self._label_keys), *(title for title, _ in columns)]
        rows = zip(self._labels(), zip(*(cells for _, cells in columns), strict=True), strict=True)
        cells = [[*label, *scores] for label, scores in rows]
        footer += [*self.cautions, *cautions]
        return Table(header, cells, footer, remarks, label_columns=len(self._label_keys))

    def csv(self) -> list[list[object]]:
        """Under each place, a tag has a column for its mean, its deviation and whether it wins."""
        columns: dict[str, list[object]] = {}
        for place in self._by_place:
            prefix = " ".join(filter(None, self._headings(place)))
            groups = [row.get(place) for row in self._rows]
            for name, scores in self._csv_scores(groups):
                for part in ("mean", "std", "wins"):
                    values = [score and self._csv_value(score, part) for score in scores]
                    columns[f"{prefix} {name} {part}".lstrip()] = values
            firsts = [group and self._scores[group, self._metrics[0]] for group in groups]
            columns[f"{prefix} runs".lstrip()] = [x and x.run_count for x in firsts]
            columns[f"{prefix} notes".lstrip()] = [x and self._csv_notes(x) for x in firsts]
        rows = zip(self._labels(), zip(*columns.values(), strict=True), strict=True)
        return [[*self._label_keys, *columns], *([*label, *values] for label, values in rows)]

    def _csv_scores(self, groups: list[Group | None]) -> list[tuple[str, list[Summary | None]]]:
        """Without --columns, a global and a personal tag each keep a column of their own."""
        if self._keys:
            return [
                (m.name, [self._scores[g, m] if g else None for g in groups]) for m in self._metrics
            ]

        def score(group: Group | None, metric: Metric, tag: str) -> Summary | None:
            if group and tag == metric.tag_of(group):
                return self._scores[group, metric]
            return self._summarise(group, tag) if group and group.has_logged(tag) else None

        tags = [(metric, tag) for metric in self._metrics for tag in metric.global_first]
        return [(tag, [score(group, metric, tag) for group in groups]) for metric, tag in tags]

    def _csv_value(self, score: Summary, part: str) -> object:
        if part == "wins":
            return int(score in self._winners)
        return self._numbers.number(score.metric, score.mean if part == "mean" else score.std)

    def _csv_notes(self, score: Summary) -> str:
        source = [f"from {score.metric}"] if self._keys and is_personal(score.metric) else []
        return "; ".join(filter(None, [*source, tables.csv_notes(score)]))

    def _labels(self) -> list[list[str]]:
        groups = [next(iter(row.values())) for row in self._rows]
        if self._is_printed:
            groups = list(map(titles.with_printed_names, groups))
        return [[group.varied.get(key, "") for key in self._label_keys] for group in groups]

    def _title(self, key_or_tag: str) -> str:
        return format_label(key_or_tag) if self._is_printed else key_or_tag

    def _metric_title(self, metric: Metric) -> str:
        return self._numbers.with_unit(self._title(metric.name), metric.name)

    def _headings(self, place: titles.Place) -> list[str]:
        return titles.headings(self._keys, place, self._is_printed)

    def _cell(self, group: Group, metric: Metric, marks: Sequence[str] = ()) -> Cell:
        score = self._scores[group, metric]
        if score.metric != metric.name:
            marks = [_PERSONAL_MARK, *marks]
        text = self._numbers.text(score.metric, score.mean, score.std)
        return Cell(text, score in self._winners, tuple(marks))

    def _columns_by_metric(self) -> tuple[list[tuple], list[str]]:
        """A row takes its number of runs, its notes and its further columns from one metric."""
        groups = [row[()] for row in self._rows]
        columns: list[tuple] = [
            (self._metric_title(metric), [self._cell(group, metric) for group in groups])
            for metric in self._metrics
        ]
        firsts = [self._scores[group, self._metrics[0]] for group in groups]
        footnotes = Footnotes(text for group in groups for text in group.warnings)
        columns.append(("runs", [str(first.run_count) for first in firsts]))
        columns += tables.target_and_x_columns(firsts, self._numbers).items()
        columns += tables.notes_column(firsts, footnotes).items()
        return columns, [*self._legend(), *footnotes.lines]

    def _columns_by_place(self, averaging: str) -> tuple[list[tuple], list[str]]:
        def warnings(group: Group, metric: Metric) -> list[str]:
            return [*self._scores[group, metric].doubts, *group.warnings]

        footnotes = Footnotes(text for pair in self._scores for text in warnings(*pair))
        # A warning about every score needs no marks.
        shared = set.intersection(*(set(warnings(*pair)) for pair in self._scores))

        def cell(group: Group | None, metric: Metric) -> Cell:
            if group is None:
                return Cell("-")
            return self._cell(group, metric, footnotes.marks({*warnings(group, metric)} - shared))

        columns: list[tuple] = []
        for place, present in self._by_place.items():
            groups = [row.get(place) for row in self._rows]
            below: dict[str, list] = {
                self._metric_title(metric): [cell(group, metric) for group in groups]
                for metric in self._metrics
            }
            firsts = [self._scores[group, self._metrics[0]] for group in present]
            for title, texts in tables.target_and_x_columns(firsts, self._numbers).items():
                by_group: dict[Group | None, str] = dict(zip(present, texts, strict=True))
                below[title] = [by_group.get(group, "-") for group in groups]
            for title, cells in below.items():
                levels = [*self._headings(place), *([title] if len(below) > 1 else [])]
                columns.append((tuple(levels), cells))

        counts = sorted({score.run_count for score in self._scores.values()} - {0}) or [0]
        seeds = f"{counts[0]} to {counts[-1]}" if len(counts) > 1 else str(counts[0])
        subject = ", ".join(map(self._metric_title, self._metrics))
        if self._is_printed:
            subject = subject[0].upper() + subject[1:]
        caption = f"{subject}, from {seeds} {'seed' if counts == [1] else 'seeds'}. {averaging}"
        return columns, [caption, *self._legend(), *footnotes.lines]

    def _legend(self) -> list[str]:
        lines = [self._verdict()] if len(self._rows) > 1 else []
        if any(score.metric != metric.name for (_, metric), score in self._scores.items()):
            lines.append(f"{_PERSONAL_MARK} Each client's own model, on that client's rows.")
        return lines

    def _verdict(self) -> str:
        if self._winners:
            mark = "*" if self._form == "table" else "Bold"
            tests = " or ".join(sorted(set(self._winners.values())))
            is_one_contest = len(self._rivals) == len(self._by_place) * len(self._metrics)
            where = "" if is_one_contest else " under the same conditions"
            return f"{mark}: ahead of each other method{where} ({tests})."
        if any(map(can_be_tested, self._rivals.values())):
            return (
                f"No method is ahead of all others (t-test over seeds, p < {SIGNIFICANCE_LEVEL})."
            )
        return (
            "Not tested: that needs several methods on one problem, and scores that vary by seed."
        )

    def _find_hidden_keys(self, groups: list[Group]) -> tuple[list[str], list[str]]:
        """Return the conditions and the other settings that vary, and that no title shows."""
        hidden = [key for key in tables.varied_keys(groups) if key not in self._label_keys]
        hidden = [key for key in hidden if key not in (*self._keys, *titles.METHOD_KEYS)]
        conditions = labels.varied_conditions(groups)
        return (
            [key for key in hidden if key in conditions and not labels.is_part_of(key, self._keys)],
            [key for key in hidden if key not in conditions and not key.endswith("._target_")],
        )


def _arrange_in_rows(by_place: dict[titles.Place, list[Group]]) -> list[_Row]:
    """Put groups with equal labels into one row, unless they are in the same column."""
    by_label: dict[tuple, list[_Row]] = {}
    for place, groups in by_place.items():
        for group in groups:
            rows = by_label.setdefault(tuple(group.varied.items()), [])
            if all(place in row for row in rows):
                rows.append({})
            next(row for row in rows if place not in row)[place] = group
    return [row for rows in by_label.values() for row in rows]
