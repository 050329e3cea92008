"""The options of `fedrun report`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fedrun.errors import UsageError
from fedrun.report.numbers import check_digits


@dataclass(frozen=True)
class Options:
    folders: Sequence[Path]
    metrics: Sequence[str] = ()  # a text for each panel, with commas between its names
    last: int = 1
    target: float | None = None
    better: str | None = None
    best: bool = False
    wide: bool = False
    columns: Sequence[str] = ()
    by: str | None = None
    rename: Sequence[tuple[str, str]] = ()  # pairs of an old and a new name
    percent: bool = False
    digits: int | None = None
    form: str = "table"
    plot: Path | None = None
    x: str | None = None
    panels: Sequence[str] = ()
    paths: bool = False
    log: bool = False
    since: int = 0
    further_tags: Sequence[str] = ()  # shown after the default metric, if they were logged
    arguments: Sequence[str] = ()  # the whole command line, which the page repeats

    def __post_init__(self) -> None:
        check_digits(self.digits)
        check_plot_path(self.plot)
        if self.last < 1:
            raise UsageError(f"--last {self.last} must be 1 or more.")
        if self.paths and (self.by or not self.draws):
            advice = "Drop --by." if self.by else "Give --plot FILE."
            raise UsageError(f"--paths adds a panel to the plot of the curves. {advice}")
        if self.by:
            self._check_by_client()

    @property
    def draws(self) -> bool:
        return bool(self.plot) or self.form == "html"

    @property
    def metric_names(self) -> list[str]:
        return [name.strip() for text in self.metrics for name in text.split(",")]

    def _check_by_client(self) -> None:
        if self.best:
            raise UsageError(
                "--by client shows every group. Drop --best, and name the best folders."
            )
        if self.columns and self.form != "html":
            raise UsageError("--by client has a column for each group of runs. Drop --columns.")
        has_others = self.last > 1 or self.target is not None
        if has_others or len(self.metric_names) > 1 or "val/" in "".join(self.metrics):
            raise UsageError(
                "--by client shows one test metric of the last round. Give at most one --metric, "
                "and drop --last and --target."
            )


def check_plot_path(path: Path | None) -> None:
    if path and path.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise UsageError(f"--plot {path} must end in .png, .pdf or .svg.")
