"""How reading a table grows: time and peak memory at ten times the rows, and at ten times the
columns, as ratios to the small table's. Each is read in a process of its own, with no cache.
"""

import multiprocessing
import os
import resource
import tempfile
import time
from pathlib import Path

import numpy as np

SHAPES = {
    "rows": [(50_000, 20), (500_000, 20)],
    "columns": [(500, 1_000), (500, 10_000)],
}


def write(path: Path, rows: int, columns: int) -> None:
    """Write numbers with three decimals. They are slowest to read: 1.234 could mean 1234."""
    values = np.random.default_rng(0).uniform(1, 9, (rows, columns))
    header = ",".join([*(f"x{n}" for n in range(columns)), "label"])
    formats = ["%.3f"] * columns + ["%d"]
    np.savetxt(path, np.c_[values, np.arange(rows) % 2], formats, ",", header=header, comments="")


def read(path: Path) -> tuple[float, float]:
    from fedrun.config.compose import Composer
    from fedrun.data.load import load_data
    from fedrun.data.readers import table  # noqa: F401  (so that importing is not measured)
    from fedrun.support import console

    os.environ["FEDRUN_DATA"] = tempfile.mkdtemp(dir=path.parent)
    settings = Composer().run(["data=table", f"data.path={path}"]).settings
    before, began = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    with console.quiet():
        load_data(settings)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return time.process_time() - began, (peak - before) / 1024


def main() -> None:
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, context.Pool(1, maxtasksperchild=1) as pool:
        path = Path(folder, "table.csv")
        for name, shapes in SHAPES.items():
            costs = []
            for shape in shapes:
                pool.apply(write, (path, *shape))
                costs.append(pool.apply(read, (path,)))
            (seconds, memory), (more_seconds, more_memory) = costs
            print(
                f"10 times the {name}: {more_seconds / seconds:.1f} times the time "
                f"({more_seconds:.0f} s), {more_memory / memory:.1f} times the memory "
                f"({more_memory:,.0f} MB)"
            )


if __name__ == "__main__":
    main()
