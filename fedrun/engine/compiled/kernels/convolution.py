"""A convolution and the max-pooling after it, on images whose channels come last.

After 2×2 pooling and a ReLU, only about one output of the convolution in eight has an error. So
the backward pass lists the errors that are not 0, and spends no arithmetic on the others.
"""

from typing import Any

from fedrun.engine.compiled.formats import (
    LANES,
    TALL_ROWS,
    TILE_LANES,
    TILE_ROWS,
    Memory,
    Sgd,
)
from fedrun.engine.compiled.kernels.optimizer import stepper
from fedrun.engine.compiled.kernels.simple import fill_with_zeros, table
from fedrun.engine.compiled.kernels.tiles import (
    Address,
    add_to,
    column,
    inlined,
    kernel,
    load,
    multiply_add,
    rows_at,
    rows_of,
    store,
    where_greater,
    zeros,
)

_step = stepper(1, LANES)


@kernel
def forward(layer: Any, memory: Memory, examples: int) -> None:
    lanes = LANES if layer.channels <= LANES else TILE_LANES
    width = -(-layer.channels // lanes) * lanes
    columns, terms = table(memory, layer.columns)
    # The product needs the channels side by side, as [channels / lanes, terms, lanes].
    matrix, maps = memory.scratch, memory.scratch + width * terms
    fill_with_zeros(matrix, width * terms)
    for channel in range(layer.channels):
        weights = memory.weights + (layer.weights + channel * layer.weight_stride)
        of_channel = matrix + (channel // lanes * lanes * terms + channel % lanes)
        for term in range(terms):
            of_channel[term * lanes] = weights[columns[term]]
    for example in range(examples):
        image = memory.values + (layer.inputs + example * layer.input_stride)
        if lanes == LANES:
            _convolve_few_channels(layer, memory, image, matrix, maps, width)
        else:
            _convolve_many_channels(layer, memory, image, matrix, maps, width)
        _pool(layer, memory, maps, width, example)


def _convolver(rows: int, lanes: int) -> Any:
    """Return the kernel that convolves one image, for so many positions and channels at a time."""

    @kernel
    def convolve(
        layer: Any, memory: Memory, image: Address, matrix: Address, maps: Address, width: int
    ) -> None:
        positions, position_count = table(memory, layer.positions)
        taps, tap_count = table(memory, layer.taps)
        for channel in range(0, width, lanes):
            weights = matrix + channel * (tap_count + 1)
            bias = load(weights, tap_count * lanes, lanes)
            for position in range(0, position_count, rows):
                patches = rows_at(image, positions + position, rows)
                total = multiply_add(1, bias, zeros(image, rows, lanes))
                for tap in range(tap_count):
                    pixels = column(patches, taps[tap], lanes)
                    total = multiply_add(pixels, load(weights, tap * lanes, lanes), total)
                store(total, rows_of(maps + position * width, width, rows), channel)

    return convolve


_convolve_few_channels = _convolver(TALL_ROWS, LANES)
_convolve_many_channels = _convolver(TILE_ROWS, TILE_LANES)


@kernel
def _pool(layer: Any, memory: Memory, maps: Address, width: int, example: int) -> None:
    """Keep each window's largest value and its position. As in PyTorch, the first wins a tie."""
    corners, pixels = table(memory, layer.corners)
    window, window_size = table(memory, layer.window)
    outputs = memory.values + (layer.outputs + example * layer.output_stride)
    winners = memory.values + (layer.winners + example * layer.output_stride)
    for pixel in range(pixels):
        corner = corners[pixel]
        for channel in range(0, layer.channels, LANES):
            largest = load(maps, corner * width + channel, LANES)
            winner = multiply_add(1, corner, zeros(maps, 1, LANES))
            for entry in range(1, window_size):
                position = corner + window[entry]
                value = load(maps, position * width + channel, LANES)
                winner = where_greater(value, largest, position, winner)
                largest = where_greater(value, largest, value, largest)
            # Lanes past the last channel hold 0, and the next pixel overwrites them.
            store(largest, outputs, pixel * layer.channels + channel)
            store(winner, winners, pixel * layer.channels + channel)


@kernel
def backward(layer: Any, memory: Memory, sgd: Sgd, examples: int) -> None:
    """Compute the errors of the inputs, and then step on the weights."""
    if layer.needs_errors:
        for example in range(examples):
            _pass_errors_back(layer, memory, memory.weights + layer.weights, example)
    gradient, size = memory.scratch, layer.channels * layer.weight_stride
    fill_with_zeros(gradient, size)
    for first in range(0, examples, layer.block):
        _add_gradient(layer, memory, first, min(first + layer.block, examples))
    unused, unused_count = table(memory, layer.unused)
    for channel in range(layer.channels):
        for entry in range(unused_count):
            gradient[channel * layer.weight_stride + unused[entry]] = 0
    for at in range(0, size, LANES):
        _step(load(gradient, at, LANES), memory, sgd, layer.weights + at, 0)


@kernel
def _add_gradient(layer: Any, memory: Memory, first: int, stop: int) -> None:
    """Add each error of these examples, times its patch of inputs, to its channel's gradient."""
    positions, _ = table(memory, layer.positions)
    vectors, vector_count = table(memory, layer.vectors)
    inputs, channels, size = memory.values + layer.inputs, layer.channels, layer.output_size
    places, factors = memory.integers, memory.scratch + channels * layer.weight_stride
    for channel in range(channels):
        gradient, count = memory.scratch + channel * layer.weight_stride, 0
        of_bias = gradient[vector_count * LANES]
        for example in range(first, stop):
            errors = memory.errors + (layer.outputs + example * layer.output_stride)
            winners = memory.values + (layer.winners + example * layer.output_stride)
            image, at = example * layer.input_stride, channel
            while at < size:
                error = errors[at]
                places[count], factors[count] = image + positions[int(winners[at])], error
                count += error != 0  # A branch here would often be mispredicted.
                of_bias += error
                at += channels
        gradient[vector_count * LANES] = of_bias
        for vector in range(0, vector_count, TALL_ROWS):
            patch = rows_at(inputs, vectors + vector, TALL_ROWS)
            total = _weighted_sum(patch, places, factors, count)
            add_to(total, rows_of(gradient, LANES, TALL_ROWS), vector * LANES)


@kernel
def _pass_errors_back(layer: Any, memory: Memory, weights: Address, example: int) -> None:
    """Add each error times its channel's weights to the errors of its patch of the inputs."""
    positions, position_count = table(memory, layer.positions)
    vectors, vector_count = table(memory, layer.vectors)
    errors = memory.errors + (layer.outputs + example * layer.output_stride)
    winners = memory.values + (layer.winners + example * layer.output_stride)
    channels, length, width = layer.channels, layer.list_length, layer.weight_stride
    # Each position has a list of its errors, and of the places of their channels' weights.
    counts, places, factors = memory.integers, memory.integers + position_count, memory.scratch
    for position in range(position_count):
        counts[position] = 0
    for pixel in range(layer.output_size // channels):
        for channel in range(channels):
            at = pixel * channels + channel
            position, error = int(winners[at]), errors[at]
            entry = position * length + counts[position]
            counts[position] += error != 0
            places[entry], factors[entry] = channel * width, error

    input_errors = memory.errors + (layer.inputs + example * layer.input_stride)
    fill_with_zeros(input_errors, layer.input_stride)
    for vector in range(0, vector_count, TALL_ROWS):
        row = rows_of(weights + vector * LANES, LANES, TALL_ROWS)
        patch = rows_at(input_errors, vectors + vector, TALL_ROWS)
        for position in range(position_count):
            if counts[position]:
                first = position * length
                total = _weighted_sum(row, places + first, factors + first, counts[position])
                add_to(total, patch, positions[position])


@inlined
def _weighted_sum(rows: Any, places: Address, factors: Address, count: int) -> Any:
    total = zeros(factors, TALL_ROWS, LANES)
    for entry in range(count):
        total = multiply_add(factors[entry], load(rows, places[entry], LANES), total)
    return total
