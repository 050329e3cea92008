"""Write TensorBoard's event file. Every start of a run writes it anew from the metrics."""

import os
import time
from pathlib import Path
from typing import Any, NamedTuple

from tensorboard.compat.proto import tensor_pb2, types_pb2
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary, SummaryMetadata
from tensorboard.plugins.custom_scalar import layout_pb2
from tensorboard.plugins.hparams import metadata as hparams
from tensorboard.plugins.hparams import plugin_data_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from fedrun.config.values import key_of
from fedrun.contracts.logger import RunInfo
from fedrun.runs.folder import CONFIG, EVENTS
from fedrun.runs.storage import writing
from fedrun.support import drawing
from fedrun.support.tags import History, MetricsRow

Charts = dict[str, dict[str, list[str]]]  # by section and chart, the patterns of the tags to draw

_MAIN_SETTINGS = (
    *("seed", "data.name", "model.name", "partition.name"),
    *("client.lr", "client.epochs", "server.optimizer", "server.lr"),
)


class Layout(NamedTuple):
    opening_tags: list[str]  # These are logged a second time, where TensorBoard shows them first.
    charts: Charts  # for the page Custom Scalars


class TensorBoard:
    """Writes events in the caller's thread, so that a full disk raises an error there."""

    def __init__(self, run: RunInfo, layout: Layout) -> None:
        self._opening_tags = layout.opening_tags
        stale = list(run.folder.glob(EVENTS))
        self._path = run.folder / f"events.out.tfevents.{time.time_ns()}.{os.getpid()}"
        with writing(run.folder):
            self._file = self._path.open("wb")
            self._records = RecordWriter(self._file)
            self._write(Event(file_version="brain.Event:2"))
            # This tells a running TensorBoard to forget what it read from earlier files.
            self._write(Event(step=0, session_log=SessionLog(status=SessionLog.START)))
            self._replay(run.history)
            for path in stale:
                # TensorBoard hangs if its file vanishes, so only the next start removes the file.
                if path.stat().st_size:
                    path.write_bytes(b"")
                else:
                    path.unlink()
        self._write_charts(layout.charts)
        self._write_hparams(run)
        lines = (run.folder / CONFIG).read_text(encoding="utf-8").splitlines()
        code_block = "".join(f"    {line}\n" for line in lines)  # TensorBoard reads Markdown.
        self._write_tensor("text", "settings", code_block.encode())

    def log(self, row: MetricsRow, clock: float | None = None) -> None:
        scalars = {tag: value for tag, value in row.items() if tag != "round"}
        # TensorBoard opens the first groups of tags, and a capital letter sorts before all others.
        scalars |= {f"Overview/{tag}": row[tag] for tag in self._opening_tags if tag in row}
        tags = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        self._write(Event(step=row["round"], summary=Summary(value=tags)), clock)

    def picture(self, tag: str, round: int, figure: Any) -> None:
        width, height = map(int, figure.bbox.size)
        image = Summary.Image(height=height, width=width, colorspace=4)
        image.encoded_image_string = drawing.png(figure).getvalue()
        self._write_value(round, tag=tag, image=image)

    def close(self) -> None:
        self._file.close()

    def _replay(self, history: History) -> None:
        """Log the earlier rounds, with clock times that are as far apart as the rounds took."""
        seconds = [row.get("time/train_s", 0) + row.get("time/eval_s", 0) for row in history]
        clock = time.time() - sum(seconds)
        for row, spent in zip(history, seconds, strict=True):
            clock += spent
            self.log(row, clock)

    def _write_charts(self, charts: Charts) -> None:
        layout = layout_pb2.Layout()
        for title, tags_by_chart in charts.items():
            section = layout.category.add(title=title)
            for name, tags in tags_by_chart.items():
                section.chart.add(title=name).multiline.tag.extend(f"^{tag}$" for tag in tags)
        self._write_tensor("custom_scalars", "custom_scalars__config__", layout.SerializeToString())

    def _write_hparams(self, run: RunInfo) -> None:
        """Write only this run's settings. TensorBoard then joins the columns of all runs."""
        session = plugin_data_pb2.SessionStartInfo(start_time_secs=time.time())
        typed = set(map(key_of, run.overrides)) - {"name"}
        for key, value in run.settings.items():
            column = key.removesuffix(".name")
            # Showing every setting would push the metrics off the page.
            if not (key in _MAIN_SETTINGS or {key, column} & typed or key.startswith("algo.")):
                continue
            if isinstance(value, int | float) and not isinstance(value, bool):
                session.hparams[column].number_value = value
            elif value is not None:  # TensorBoard cannot sort a column of both numbers and text.
                session.hparams[column].string_value = str(value)
        data = plugin_data_pb2.HParamsPluginData(session_start_info=session)
        metadata = hparams.create_summary_metadata(data)
        tag = hparams.SESSION_START_INFO_TAG
        self._write_value(0, tag=tag, metadata=metadata, tensor=hparams.NULL_TENSOR)

    def _write_tensor(self, plugin: str, tag: str, content: bytes) -> None:
        metadata = SummaryMetadata(plugin_data=SummaryMetadata.PluginData(plugin_name=plugin))
        tensor = tensor_pb2.TensorProto(dtype=types_pb2.DT_STRING, string_val=[content])
        self._write_value(0, tag=tag, metadata=metadata, tensor=tensor)

    def _write_value(self, round: int, **fields: Any) -> None:
        self._write(Event(step=round, summary=Summary(value=[Summary.Value(**fields)])))

    def _write(self, event: Event, clock: float | None = None) -> None:
        event.wall_time = clock or time.time()
        with writing(self._path):
            self._records.write(event.SerializeToString())
            self._file.flush()


def read_picture(folder: Path, tag: str) -> bytes | None:
    """Return the first PNG with this tag in a run's event files, if they have one."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    for path in sorted(folder.glob(EVENTS), reverse=True):
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                if value.tag == tag and value.HasField("image"):
                    return value.image.encoded_image_string
    return None
