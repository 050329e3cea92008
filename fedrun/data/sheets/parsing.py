"""Parse the table files of data.path once, cache the result, and turn it into a `Source`."""

from collections.abc import Callable
from typing import Any

from fedrun.config.schema import Data
from fedrun.data.examples import FileFormat, Source
from fedrun.data.io import cache
from fedrun.data.io.data_files import DataFiles, find_data_files
from fedrun.data.prepare.targets import FrequentTags
from fedrun.data.rows_by_split import divide_by_split
from fedrun.data.sheets.formats import SUFFIXES
from fedrun.data.sheets.labelled import LabelledSheet

Parsed = dict[str, Any]  # "x", the entries of `LabelledSheet.encode_labels`, and perhaps more

# The cache's key includes these settings, because the parsed result depends on them.
_PARSE_SETTINGS = """header columns sheet encoding label client text features exclude categorical
    decimal date_format missing missing_values task tokenizer verbatim protect event prompt
    response messages separator row_end group time split window horizon sparse shape split_by
    image image_size scale""".split()  # noqa: SIM905


def parse_files(
    config: Data, parse: Callable[[LabelledSheet], Parsed], files: DataFiles | None = None
) -> Parsed:
    """Return the cached result of `parse` for these files, or else for those of data.path."""
    found = files or find_data_files(config, SUFFIXES)

    def read() -> Parsed:
        rows = LabelledSheet(found, config)
        return parse(rows) | {"warnings": rows.findings.warnings}

    key: list[Any] = [cache.hash_files(found.paths), [*map(str, found.paths)]]
    key += [found.splits, found.clients]
    key += [getattr(config, name) for name in _PARSE_SETTINGS]
    key += [config.test_fraction > 0, config.val_fraction > 0]
    parsed = cache.cached(config.name, key, read, found.paths)
    return parsed | {"warnings": found.warnings + parsed["warnings"]}


def to_source(parsed: Parsed, config: Data) -> Source:
    by_row = ("x", "y", "split", "client", "client_names", "group", "time")
    return Source(
        parsed["task"],
        parsed["labels"],
        **divide_by_split(*(parsed[name] for name in by_row)),
        steps=[FrequentTags(parsed["labels"], config)] if parsed["task"] == "multilabel" else [],
        written_labels=parsed["written"],
        file_format=FileFormat(label_column=parsed["label_column"]),
        warnings=parsed["warnings"],
        split_remark=parsed["split_remark"],
        has_dropped_rows=parsed["has_dropped_rows"],
    )
