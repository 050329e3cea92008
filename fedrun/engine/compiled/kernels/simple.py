"""The layers without weights. ReLU and dropout work in place."""

from typing import Any

import numpy as np

from fedrun.engine.compiled.formats import LANES, Memory
from fedrun.engine.compiled.kernels.tiles import Address, kernel, load, store, where_greater


@kernel
def table(memory: Memory, place: int) -> tuple[Address, int]:
    """Return a table's entries and their number."""
    return memory.tables + (place + 1), memory.tables[place]


@kernel
def fill_with_zeros(numbers: Address, count: int) -> None:
    for at in range(count):
        numbers[at] = 0


@kernel
def relu(layer: Any, memory: Memory, numbers: Address, examples: int) -> None:
    """Keep the `numbers`, which are the values or the errors, only where the value is positive."""
    values, numbers = memory.values + layer.outputs, numbers + layer.outputs
    for at in range(0, examples * layer.output_stride, LANES):
        store(where_greater(load(values, at, LANES), 0, load(numbers, at, LANES), 0), numbers, at)


@kernel
def drop_out(layer: Any, memory: Memory, numbers: Address, examples: int, key: int) -> None:
    """Apply the mask of `keyed_dropout` to the `numbers`, which are the values or the errors."""
    indices, size = table(memory, layer.sources)
    threshold, factor = np.int32(layer.threshold), layer.factor
    for example in range(examples):
        row = numbers + (layer.outputs + example * layer.output_stride)
        first = layer.first_counter + example * size
        for at in range(size):
            bits = np.int32((first + indices[at]) * -0x61C88647 + key)
            bits = np.int32((bits ^ (bits >> 15)) * -0x7A143595)
            bits = np.int32((bits ^ (bits >> 15)) * -0x3D4D51CB)
            row[at] *= factor if bits >= threshold else 0


@kernel
def move(layer: Any, memory: Memory, examples: int, is_forward: bool) -> None:
    """Add each source, times a factor, to its destination. This reorders, pads or averages."""
    sources, count = table(memory, layer.sources)
    destinations, _ = table(memory, layer.destinations)
    for example in range(examples):
        inputs = layer.inputs + example * layer.input_stride
        outputs = layer.outputs + example * layer.output_stride
        if is_forward:
            old, new, size = memory.values + inputs, memory.values + outputs, layer.output_size
            read, written = sources, destinations
        else:
            old, new, size = memory.errors + outputs, memory.errors + inputs, layer.input_size
            read, written = destinations, sources
        if count == layer.input_size == size and layer.factor == 1:
            for at in range(count):
                new[written[at]] = old[read[at]]
        else:
            fill_with_zeros(new, size)
            for at in range(count):
                new[written[at]] += layer.factor * old[read[at]]
