"""Lay a chain of layers out for the kernels: its weights, its values and its tables of indices."""

import math
from typing import Any

import numpy as np
import torch

from fedrun.contracts.layout import Layout
from fedrun.engine.compiled import formats
from fedrun.engine.compiled.formats import LANES, TALL_ROWS, TILE_LANES, TILE_ROWS, Memory
from fedrun.engine.network.chain import Chain, Convolution, Dense, Dropout, Layer, Pooling, Relu
from fedrun.engine.network.layers import dropout_threshold, first_counter

_CACHED_INPUTS = 6000  # So many numbers fit in the fastest cache, with room for the rest.


def can_compile(chain: Chain) -> bool:
    """Return whether the kernels have all these layers. They max-pool only after a convolution."""
    pools = [layer for layer, _ in _join_pooling(chain.layers) if isinstance(layer, Pooling)]
    return isinstance(chain.layers[-1], Dense) and not any(pool.is_max for pool in pools)


class Program:
    """Describes a network to the kernels. All sizes count numbers, and not bytes.

    Each layer's outputs have a row for each example. In that row, `order` tells for each place
    which number of PyTorch's flattened tensor it holds.
    """

    def __init__(self, chain: Chain, layout: Layout) -> None:
        self._flat = layout.views(torch.empty(layout.size, device="meta"))
        self._layers: list[dict[str, Any]] = []
        self._tables: list[np.ndarray] = []
        self._runs: list[np.ndarray] = []
        self._weight_count = self._value_count = self._scratch = self._dropouts = 0
        self._order = np.arange(chain.input_size)
        self._latest = self._reserve(chain.input_size)  # the place of the latest outputs
        for layer, pooling in _join_pooling(chain.layers):
            if isinstance(layer, Dense):
                self._add_dense(layer)
            elif isinstance(layer, Convolution):
                self._add_convolution(layer, pooling)
            elif isinstance(layer, Pooling):
                self._add_averaging(layer)
            elif isinstance(layer, Dropout):
                self._add_dropout(layer)
            else:
                self._add(formats.RELU)
        self.tables = np.concatenate([np.zeros(0, np.int64), *self._tables])
        # A run is a row or a column of a parameter. It is described by five numbers: its start
        # and stride in the flat weights, its start and stride in the padded ones, and its length.
        self.runs = np.concatenate(self._runs)

    def layers(self, examples: int) -> np.ndarray:
        """Return the layers' records, for batches of up to so many examples."""
        records = np.zeros(len(self._layers), formats.LAYER)
        for record, layer in zip(records, self._layers, strict=True):
            for name, value in layer.items():
                record[name] = value
        for name in ("inputs", "outputs", "winners"):
            records[name] *= examples + TILE_ROWS  # The last tile may reach past the last example.
        return records

    def memory(self, examples: int, dtype: torch.dtype) -> Memory:
        """Return what one thread works in. PyTorch aligns its memory to cache lines."""
        count = self._value_count * (examples + TILE_ROWS)
        values, errors = torch.zeros(2, count, dtype=dtype).numpy()
        scratch = torch.zeros(self._scratch, dtype=dtype).numpy()
        integers = np.empty(self._scratch, np.int64)
        vectors = torch.empty(4, self._weight_count, dtype=dtype).numpy()
        return Memory(self.tables, values, errors, scratch, integers, *vectors)

    def _add_dense(self, layer: Dense) -> None:
        outputs, inputs = self._flat[layer.weight].shape
        self._reorder(np.arange(inputs))
        width = _round_up(inputs + 1, TILE_LANES)
        fields = self._weight_fields(layer, width, (width, 1), bias_column=inputs)
        self._add(formats.DENSE, np.arange(outputs), **fields)
        self._weight_count += _round_up(outputs, TILE_ROWS) * width

    def _add_convolution(self, layer: Convolution, pooling: Pooling | None) -> None:
        outputs, channels, *kernel = self._flat[layer.weight].shape
        image = (
            np.arange(math.prod(layer.input_shape)).reshape(layer.input_shape).transpose(1, 2, 0)
        )
        image = np.pad(image, [(side, side) for side in (*layer.padding, 0)], constant_values=-1)
        self._reorder(image.flatten())
        places = np.arange(image.size).reshape(image.shape)
        positions, _ = _windows(places[:, :, 0], kernel, layer.stride)
        numbers = np.arange(positions.size).reshape(positions.shape)
        size, stride = (pooling.size, pooling.stride) if pooling else ((1, 1), (1, 1))
        corners, window = _windows(numbers, size, stride)

        # Each row of a patch is contiguous in the inputs, and is padded to whole vectors.
        row_length = _round_up(kernel[1] * channels, LANES)
        vectors = (places[: kernel[0], 0, :1] + np.arange(0, row_length, LANES)).flatten()
        vectors = np.pad(vectors, (0, -len(vectors) % TALL_ROWS))
        bias_column = len(vectors) * LANES
        width = _round_up(bias_column + 1, TILE_LANES)
        columns = np.add.outer(np.arange(kernel[0]) * row_length, np.arange(kernel[1] * channels))
        used = [*columns.flat, bias_column] if layer.bias else columns
        tables = {
            "positions": positions,
            "taps": places[: kernel[0], : kernel[1]],
            "vectors": vectors,
            "columns": np.append(columns, bias_column),
            "unused": np.setdiff1d(np.arange(width), used),
            "corners": corners,
            "window": window,
        }
        block = max(1, _CACHED_INPUTS // image.size)
        list_length = outputs * int(np.bincount(np.add.outer(corners, window).flatten()).max()) + 1
        self._add(
            formats.CONVOLUTION,
            np.arange(outputs * corners.size).reshape(outputs, -1).T.flatten(),
            channels=outputs,
            winners=self._reserve(outputs * corners.size),
            block=block,
            list_length=list_length,
            **self._weight_fields(layer, width, (width, 1, row_length, channels), bias_column),
            **{name: self._table(entries) for name, entries in tables.items()},
        )
        self._weight_count += outputs * width
        self._scratch = max(
            self._scratch,
            _round_up(outputs, TILE_LANES) * (columns.size + 1 + positions.size + TALL_ROWS),
            outputs * width + block * corners.size + 1,
            positions.size * (list_length + 1),
        )

    def _add_averaging(self, layer: Pooling) -> None:
        channels, height, width = layer.input_shape
        pixels = np.arange(height * width).reshape(height, width)
        corners, window = _windows(pixels, layer.size, layer.stride)
        by_channel = np.arange(channels) * pixels.size
        sources = np.add.outer(np.add.outer(window.flatten(), corners.flatten()), by_channel)
        order = np.arange(channels * corners.size).reshape(channels, -1).T.flatten()
        destinations = np.tile(np.arange(len(order)), window.size)
        self._add_move(order, sources.flatten(), destinations, 1 / window.size)

    def _add_dropout(self, layer: Dropout) -> None:
        self._add(
            formats.DROPOUT,
            sources=self._table(self._order),
            first_counter=first_counter(self._dropouts),
            threshold=dropout_threshold(layer.rate),
            factor=1 / (1 - layer.rate),
        )
        self._dropouts += 1

    def _reorder(self, order: np.ndarray) -> None:
        """Bring the latest outputs into this order, in which -1 stands for padding."""
        if not np.array_equal(order, self._order):
            self._add_move(order, order[order >= 0], np.flatnonzero(order >= 0), 1)

    def _add_move(
        self, order: np.ndarray, sources: np.ndarray, destinations: np.ndarray, factor: float
    ) -> None:
        """Add a move. Its `sources` are indices into PyTorch's tensor."""
        places = self._table(self._order.argsort()[sources])
        to = self._table(destinations)
        self._add(formats.MOVE, order, sources=places, destinations=to, factor=factor)

    def _add(self, kind: int, order: np.ndarray | None = None, **fields: Any) -> None:
        """Add a layer whose outputs have this order. Without an order, it works in place."""
        fields |= {"kind": kind, "needs_errors": self._weight_count > 0}
        size = len(self._order)
        fields |= {"inputs": self._latest, "input_size": size, "input_stride": _stride(size)}
        if order is not None:
            self._order, self._latest, size = order, self._reserve(len(order)), len(order)
        fields |= {"outputs": self._latest, "output_size": size, "output_stride": _stride(size)}
        self._layers.append(fields)

    def _weight_fields(
        self, layer: Dense | Convolution, width: int, strides: tuple[int, ...], bias_column: int
    ) -> dict[str, int]:
        """Note where the layer's parameters go, and return the fields that tell the kernels."""
        self._add_runs(layer.weight, self._weight_count, strides)
        if layer.bias:
            self._add_runs(layer.bias, self._weight_count + bias_column, (width,))
        return {"weights": self._weight_count, "weight_stride": width, "has_bias": bool(layer.bias)}

    def _add_runs(self, name: str, start: int, strides: tuple[int, ...]) -> None:
        flat = self._flat[name]
        axis = min(1, flat.ndim - 1)  # A run goes along the inputs, or along a bias.
        firsts = np.indices(flat.narrow(axis, 0, 1).shape).reshape(flat.ndim, -1).T
        in_flat, in_padded = (
            flat.storage_offset() + firsts @ flat.stride(),
            start + firsts @ strides,
        )
        columns: Any = in_flat, flat.stride(axis), in_padded, strides[axis], flat.shape[axis]
        self._runs.append(np.stack(np.broadcast_arrays(*columns), 1))

    def _reserve(self, size: int) -> int:
        self._value_count += _stride(size)
        return self._value_count - _stride(size)

    def _table(self, entries: np.ndarray) -> int:
        """Store a table, and return its place. A tile may read a few zeros past its end."""
        place = sum(map(len, self._tables))
        self._tables.append(np.r_[entries.size, entries.flatten(), [0] * TALL_ROWS])
        return place


def _join_pooling(layers: tuple[Layer, ...]) -> list[tuple[Layer, Pooling | None]]:
    """Give each convolution its max-pooling. A ReLU between them may as well come after both."""
    joined: list[tuple[Layer, Pooling | None]] = []
    for layer in layers:
        at = -2 if len(joined) > 1 and isinstance(joined[-1][0], Relu) else -1
        before, pooling = joined[at] if joined else (None, None)
        if (
            isinstance(before, Convolution)
            and pooling is None
            and isinstance(layer, Pooling)
            and layer.is_max
            and layer.input_shape == before.output_shape
        ):
            joined[at] = before, layer
        else:
            joined.append((layer, None))
    return joined


def _windows(grid: np.ndarray, size: Any, stride: Any) -> tuple[np.ndarray, np.ndarray]:
    """Given a map's places, return those of each window's corner, and those of the first window."""
    rows, columns = grid.shape[0] - size[0] + 1, grid.shape[1] - size[1] + 1
    return grid[: rows : stride[0], : columns : stride[1]], grid[: size[0], : size[1]]


def _stride(size: int) -> int:
    """Return the length of an example's row. A vector may reach past its last value."""
    return _round_up(size + LANES, TILE_LANES)


def _round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit
