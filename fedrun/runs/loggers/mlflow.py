"""Log to MLflow. Its environment variables, such as MLFLOW_TRACKING_URI, apply."""

import hashlib
import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from fedrun import Logger, RunInfo
from fedrun.errors import require
from fedrun.runs.storage import read_json, write_json
from fedrun.support.tags import MetricsRow

_SECONDS_BETWEEN_CALLS = 5  # A call takes longer than a small round.
_LONGEST_KEY = 250


@dataclass
class MLflow(Logger):
    """Keeps one MLflow run for each folder, and sends each round once, also after a resume."""

    project: str | None
    uri: str | None

    def __post_init__(self) -> None:
        require("logger=mlflow", "mlflow", "mlflow")

    def open(self, run: RunInfo) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param
        from mlflow.exceptions import MlflowException

        # By default, MLflow would retry a server that is down for minutes.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")
        self._client = client = MlflowClient(self.uri)
        path, store = run.folder / "mlflow.json", client.tracking_uri
        if not path.exists() or read_json(path)["store"] != store:
            tags = {"fedrun.folder": str(run.folder), "fedrun.sweep": run.sweep or ""}
            name = self.project or run.sweep or "fedrun"
            if client.get_experiment_by_name(name) is None:
                with suppress(MlflowException):  # A parallel job may have just created it.
                    client.create_experiment(name)
            experiment = client.get_experiment_by_name(name).experiment_id
            created = client.create_run(experiment, tags=tags, run_name=run.folder.name)
            write_json(path, {"id": created.info.run_id, "store": store})
        self._id = read_json(path)["id"]
        client.update_run(self._id, "RUNNING")

        logged = client.get_run(self._id).data
        # MLflow lets no parameter change, so an extended run keeps its first `rounds`.
        new = {_key(key): str(value) for key, value in run.settings.items()}
        params = [Param(key, value) for key, value in new.items() if key not in logged.params]
        client.log_batch(self._id, params=params)
        self._sent = {
            (key, point.step)
            for key in logged.metrics
            for point in client.get_metric_history(self._id, key)
        }
        self._waiting: list[Any] = []
        self._due = time.monotonic() + _SECONDS_BETWEEN_CALLS
        for row in run.history:
            self.log(row)

    def log(self, row: MetricsRow) -> None:
        from mlflow.entities import Metric

        now, round = int(1000 * time.time()), row["round"]
        self._waiting += [
            Metric(_key(tag), value, now, round)
            for tag, value in row.items()
            if tag != "round" and (_key(tag), round) not in self._sent
        ]
        if time.monotonic() >= self._due:
            self._send()

    def picture(self, tag: str, round: int, figure: Any) -> None:
        self._client.log_figure(self._id, figure, f"{tag}.png")

    def close(self, status: str) -> None:
        self._send()
        statuses = {"finished": "FINISHED", "interrupted": "KILLED"}
        self._client.set_terminated(self._id, statuses.get(status, "FAILED"))

    def _send(self) -> None:
        self._client.log_batch(self._id, self._waiting)
        self._waiting, self._due = [], time.monotonic() + _SECONDS_BETWEEN_CALLS


def _key(tag: str) -> str:
    """Return the tag as a plain relative path, as MLflow requires. It may hold a client's name."""
    parts = tag.split("/", 2 if tag.startswith("clients/") else -1)
    key = "/".join(map(_escape, parts))
    if len(key.encode()) <= _LONGEST_KEY:
        return key
    start = key.encode()[: _LONGEST_KEY - 9].decode(errors="ignore")
    return f"{start}_{hashlib.sha256(tag.encode()).hexdigest()[:8]}"


def _escape(text: str) -> str:
    refused = "." if text in (".", "..") else r"[^\w. -]"
    return re.sub(refused, lambda match: f"_{ord(match[0]):x}_", text) or "_"
