"""Read the formats that declare their columns' types: Parquet, and Weka's ARFF."""

import io
import json
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fedrun.data.io import files
from fedrun.data.sheets.sheet import Origin, Sheet


def read_parquet(path: Path, content: bytes) -> Sheet:
    import pyarrow.parquet as pq

    table = pq.ParquetFile(io.BytesIO(content)).read().flatten()
    columns = zip(map(str.strip, table.column_names), table.columns, strict=True)
    return Sheet.from_columns(Origin(path), columns, np.arange(len(table)) + 1)


def has_binary_column(path: Path) -> bool:
    """Return whether this is a Parquet file with a column of bytes, such as images."""
    import pyarrow.parquet as pq

    if path.suffix.lower() != ".parquet":
        return False
    with files.reading(path, "Parquet", pa.ArrowException):
        schema = pq.read_schema(path).empty_table().flatten().schema
    return any(pa.types.is_binary(kind) or pa.types.is_large_binary(kind) for kind in schema.types)


def read_class_names(path: Path, column: str) -> list[str] | None:
    """Return the names that Hugging Face's library stored for a column of class numbers."""
    import pyarrow.parquet as pq

    described = json.loads((pq.read_schema(path).metadata or {}).get(b"huggingface", "{}"))
    return described.get("info", {}).get("features", {}).get(column, {}).get("names")


def read_arff(path: Path, text: str) -> Sheet:
    from scipy.io import arff

    try:
        records, header = arff.loadarff(io.StringIO(text, newline=None))
    except (NotImplementedError, ValueError, IndexError, StopIteration, arff.ArffError) as error:
        raise ValueError(
            f"SciPy's reader of ARFF stops with {error!r}. It takes no string attributes, sparse "
            "rows, letters outside ASCII or spaces around values, so save such a file as CSV"
        ) from None
    kinds = dict(zip(header.names(), header.types(), strict=True))
    if "relational" in kinds.values():
        raise ValueError("it has a relational attribute. Save its series as arrays")
    nominal = frozenset(name for name, kind in kinds.items() if kind == "nominal")
    columns = [(name, _arff_column(records[name])) for name in kinds]
    origin = Origin(path, category_columns=nominal)
    return Sheet.from_columns(origin, columns, np.arange(len(records)) + 1)


def _arff_column(values: np.ndarray) -> Any:
    if values.dtype.kind == "f":
        return pa.array(values, from_pandas=True)  # NaN becomes a missing cell.
    texts = values.astype(str)
    return pa.array(texts, mask=np.isin(texts, ["?", "NaT"]))
