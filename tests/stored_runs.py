"""Write made-up runs for the tests of `fedrun report`, and read its tables."""

import csv
import io
import json
from pathlib import Path

from support import cli, settings_of

from fedrun.config import values
from fedrun.runs.storage import write_json


def write_run(
    name, line, scores, status="finished", validation=None, source="same", personal=None, **options
):
    """A run's record and metrics, with the scores that the test needs."""
    folder = Path("runs", name)
    folder.mkdir(parents=True)
    settings = values.nested(settings_of(f"rounds=3 {line}"))
    settings["algo"] |= options
    record = {
        "status": status,
        "overrides": line.split(),
        "workdir": ".",
        "data": {"source": source},
    }
    write_json(folder / "run.json", record | {"settings": settings})
    extra = {} if validation is None else {"val/macro_f1": validation}
    extra |= {} if personal is None else {"personal/macro_f1": personal}
    rows = [
        {"round": n, "test/macro_f1": s, "test/loss": 1 - s, **extra} for n, s in enumerate(scores)
    ]
    (folder / "metrics.jsonl").write_text(
        "".join(json.dumps(row) + "\n" for row in rows) + '{"torn'
    )


def report(capsys, line=""):
    capsys.readouterr()
    assert cli(f"report runs {line}") == 0
    return capsys.readouterr().out


def rows(capsys, line=""):
    return list(csv.DictReader(io.StringIO(report(capsys, f"--format csv {line}"))))
