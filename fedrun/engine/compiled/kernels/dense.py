"""A dense layer. Its bias is the weight of one more input, which is always 1."""

from typing import Any

from fedrun.engine.compiled.formats import (
    DOT_ROWS,
    LANES,
    TILE_LANES,
    TILE_ROWS,
    Memory,
    Sgd,
)
from fedrun.engine.compiled.kernels.optimizer import stepper
from fedrun.engine.compiled.kernels.tiles import (
    Address,
    column,
    inlined,
    kernel,
    load,
    multiply_add,
    rows_of,
    store,
    store_row_sums,
    zeros,
)

_BLOCK = 16  # So many rows of the weights stay in the cache while all examples meet them.
_step = stepper(TILE_ROWS, TILE_LANES)


@kernel
def forward(layer: Any, memory: Memory, examples: int) -> None:
    inputs, outputs = memory.values + layer.inputs, memory.values + layer.outputs
    width = layer.weight_stride
    for example in range(examples):
        inputs[example * layer.input_stride + layer.input_size] = layer.has_bias
    for block in range(0, layer.output_size, _BLOCK):
        for example in range(0, examples, DOT_ROWS):
            x = rows_of(inputs + example * layer.input_stride, layer.input_stride, DOT_ROWS)
            y = rows_of(outputs + example * layer.output_stride, layer.output_stride, DOT_ROWS)
            for output in range(block, min(block + _BLOCK, layer.output_size), 2):
                weights = memory.weights + (layer.weights + output * width)
                first = second = zeros(weights, DOT_ROWS, LANES)
                for at in range(0, width, LANES):
                    values = load(x, at, LANES)
                    first = multiply_add(values, load(weights, at, LANES), first)
                    second = multiply_add(values, load(weights + width, at, LANES), second)
                store_row_sums(first, y, output)
                store_row_sums(second, y, output + 1)


@kernel
def backward(layer: Any, memory: Memory, sgd: Sgd, examples: int) -> None:
    """Compute the errors of the inputs, and then step on the weights."""
    inputs, errors = memory.values + layer.inputs, memory.errors + layer.outputs
    width, stride = layer.weight_stride, layer.output_stride
    if layer.needs_errors:
        weights, input_errors = memory.weights + layer.weights, memory.errors + layer.inputs
        for at in range(0, width, TILE_LANES):
            for example in range(0, examples, TILE_ROWS):
                left = rows_of(errors + example * stride, stride, TILE_ROWS)
                product = _product(left, 1, weights + at, width, layer.output_size)
                first = input_errors + example * layer.input_stride
                store(product, rows_of(first, layer.input_stride, TILE_ROWS), at)
        for example in range(examples):  # The constant input is no output of the layer before.
            input_errors[example * layer.input_stride + layer.input_size] = 0
    for output in range(0, layer.output_size, TILE_ROWS):
        left = rows_of(errors + output, 1, TILE_ROWS)
        for at in range(0, width, TILE_LANES):
            gradient = _product(left, stride, inputs + at, layer.input_stride, examples)
            _step(gradient, memory, sgd, layer.weights + output * width + at, width)


@inlined
def _product(left: Any, left_stride: int, right: Address, right_stride: int, terms: int) -> Any:
    """Return a tile of a matrix product. The strides lead from one term of its sums to the next."""
    total = zeros(right, TILE_ROWS, TILE_LANES)
    for term in range(terms):
        factors = column(left, term * left_stride, TILE_LANES)
        total = multiply_add(factors, load(right, term * right_stride, TILE_LANES), total)
    return total
