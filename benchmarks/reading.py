"""How reading and splitting a table grow: time and peak memory at ten times the rows or columns,
as ratios to the small table's. Each is read in a process of its own, with no cache.
"""

import multiprocessing
import os
import resource
import tempfile
import time
from pathlib import Path

import numpy as np

VISITS = [(50_000, 0), (500_000, 0)]
# By name: the rows and numeric columns of a small and a large table, and the settings.
CASES = {
    "rows": ([(50_000, 20), (500_000, 20)], ""),
    "columns": ([(500, 1_000), (500, 10_000)], ""),
    "rows, by group": (VISITS, "data.group=patient data.features=[x]"),
    "rows, by time": (VISITS, "data.time=date data.features=[x]"),
    "rows, in windows": (VISITS, "data.time=date data.features=[x] data.window=24"),
    "rows and items": (VISITS, "data.group=patient data.features=[x,item] data.categorical=item"),
}


def write(path: Path, rows: int, columns: int) -> None:
    """Write numbers with three decimals. They are slowest to read: 1.234 could mean 1234."""
    if not columns:
        return write_visits(path, rows)
    values = np.random.default_rng(0).uniform(1, 9, (rows, columns))
    header = ",".join([*(f"x{n}" for n in range(columns)), "label"])
    formats = ["%.3f"] * columns + ["%d"]
    np.savetxt(path, np.c_[values, np.arange(rows) % 2], formats, ",", header=header, comments="")


def write_visits(path: Path, rows: int) -> None:
    """Write a table whose numbers of patients, dates and items grow with its rows."""
    rng = np.random.default_rng(0)
    columns = {
        "patient": rng.integers(rows // 8, size=rows),
        "date": np.datetime64("2020-01-01T00:00") + rng.permutation(rows),
        "item": rng.integers(rows // 50, size=rows),
        "x": rng.normal(size=rows).round(4),
        "label": rng.normal(size=rows).round(4),
    }
    cells = np.stack([column.astype(str) for column in columns.values()], 1)
    np.savetxt(path, cells, "%s", ",", header=",".join(columns), comments="")


def read(path: Path, more: str) -> tuple[float, float]:
    from fedrun.config.compose import Composer
    from fedrun.data.load import load_data
    from fedrun.data.readers import table  # noqa: F401  (so that importing is not measured)
    from fedrun.support import console

    os.environ["FEDRUN_DATA"] = tempfile.mkdtemp(dir=path.parent)
    settings = Composer().run(["data=table", f"data.path={path}", *more.split()]).settings
    before, began = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    with console.quiet():
        load_data(settings)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return time.process_time() - began, (peak - before) / 1024


def main() -> None:
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, context.Pool(1, maxtasksperchild=1) as pool:
        path = Path(folder, "table.csv")
        for name, (shapes, more) in CASES.items():
            costs = []
            for shape in shapes:
                pool.apply(write, (path, *shape))
                costs.append(pool.apply(read, (path, more)))
            (seconds, memory), (more_seconds, more_memory) = costs
            print(
                f"10 times the {name}: {more_seconds / seconds:.1f} times the time "
                f"({more_seconds:.0f} s), {more_memory / memory:.1f} times the memory "
                f"({more_memory:,.0f} MB)"
            )


if __name__ == "__main__":
    main()
