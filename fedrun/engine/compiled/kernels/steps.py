"""Take clients through their batches. This is the only kernel that Python calls."""

from typing import Any

import numpy as np

from fedrun.engine.compiled.formats import (
    BINARY_CROSS_ENTROPY,
    CONVOLUTION,
    CROSS_ENTROPY,
    DENSE,
    DROPOUT,
    MOVE,
    NO_LOSS,
    RELU,
    Memory,
    Sgd,
    Steps,
    Vectors,
    Work,
)
from fedrun.engine.compiled.kernels import convolution, dense, losses, simple
from fedrun.engine.compiled.kernels.tiles import Address, kernel, pointer


def run(
    layers: np.ndarray,
    runs: np.ndarray,  # where the flat weights lie among the padded ones; see `Program.runs`
    arrays: Memory,
    vectors: Vectors,
    steps: Steps,
    work: Work,
    first_client: int,
    decays: np.ndarray,  # for that client and those after it
    loss_sums: np.ndarray,  # for the same clients; the loss of each example is added here
) -> None:
    """Take these clients one after another, so that each one's weights stay in the cache."""
    memory = Memory(
        pointer(arrays.tables),
        pointer(arrays.values),
        pointer(arrays.errors),
        pointer(arrays.scratch),
        pointer(arrays.integers),
        pointer(arrays.weights),
        pointer(arrays.velocity),
        pointer(arrays.offset),
        pointer(arrays.total),
    )
    number, size, takes_steps = decays.dtype.type, len(arrays.weights), work.loss != NO_LOSS
    lr, momentum = number(work.lr), number(work.momentum)
    has_offset, has_total = len(vectors.offset) > 0, len(vectors.total) > 0
    for at in range(len(decays)):
        client = first_client + at
        if work.forward:
            _pad(runs, vectors.weights, client, memory.weights, size)
        if takes_steps:
            _pad(runs, vectors.velocity, client, memory.velocity, size)
            _pad(runs, vectors.offset, client, memory.offset, size)
            _pad(runs, vectors.total, client, memory.total, size)
        sgd = Sgd(
            lr, momentum, decays[at], work.is_nesterov, has_offset, has_total, not takes_steps
        )
        for step in range(len(steps.lengths)):
            examples, key = steps.lengths[step, client], steps.keys[step, client]
            place = (step * steps.rows.shape[1] + client) * steps.rows.shape[2]
            x, rows, last = pointer(steps.x), pointer(steps.rows) + place, len(layers) - 1
            if examples and work.forward:
                _copy_inputs(layers[0], memory.values, x, rows, examples)
                for index in range(len(layers)):
                    _forward(layers[index], memory, examples, key, work.drops_out)
            if examples and takes_steps:
                targets, scale = pointer(steps.targets), pointer(steps.scale) + place
                loss_sums[at] += _loss(layers[last], memory, targets, rows, scale, examples, work)
            if examples and work.backward:
                for index in range(last, -1, -1):
                    _backward(layers[index], memory, sgd, examples, key)
                    if len(steps.feature_errors) and index == last:
                        more = pointer(steps.feature_errors)
                        _add_errors(layers[last], memory.errors, more, rows, examples)
        _unpad(runs, vectors.gradient, client, memory.velocity)
        if takes_steps:
            _unpad(runs, vectors.velocity, client, memory.velocity)
            _unpad(runs, vectors.weights, client, memory.weights)
            _unpad(runs, vectors.total, client, memory.total)


@kernel
def _pad(runs: np.ndarray, vectors: np.ndarray, client: int, padded: Address, size: int) -> None:
    if len(vectors):
        simple.fill_with_zeros(padded, size)
        flat = pointer(vectors) + client % len(vectors) * vectors.shape[1]
        for at in range(len(runs)):
            _copy(flat + runs[at, 0], runs[at, 1], padded + runs[at, 2], runs[at, 3], runs[at, 4])


@kernel
def _unpad(runs: np.ndarray, vectors: np.ndarray, client: int, padded: Address) -> None:
    if len(vectors):
        flat = pointer(vectors) + client * vectors.shape[1]
        for at in range(len(runs)):
            _copy(padded + runs[at, 2], runs[at, 3], flat + runs[at, 0], runs[at, 1], runs[at, 4])


@kernel
def _copy(old: Address, old_stride: int, new: Address, new_stride: int, count: int) -> None:
    if old_stride == new_stride == 1:  # The compiler can vectorise this loop.
        for at in range(count):
            new[at] = old[at]
    else:
        for at in range(count):
            new[at * new_stride] = old[at * old_stride]


@kernel
def _copy_inputs(layer: Any, values: Address, x: Address, rows: Address, examples: int) -> None:
    size = layer.input_size
    for example in range(examples):
        inputs = values + (layer.inputs + example * layer.input_stride)
        _copy(x + rows[example] * size, 1, inputs, 1, size)


@kernel
def _add_errors(layer: Any, errors: Address, more: Address, rows: Address, examples: int) -> None:
    size = layer.input_size
    for example in range(examples):
        for at in range(size):
            place = layer.inputs + example * layer.input_stride + at
            errors[place] += more[rows[example] * size + at]


@kernel
def _forward(layer: Any, memory: Memory, examples: int, key: int, drops_out: bool) -> None:
    if layer.kind == DENSE:
        dense.forward(layer, memory, examples)
    elif layer.kind == CONVOLUTION:
        convolution.forward(layer, memory, examples)
    elif layer.kind == RELU:
        simple.relu(layer, memory, memory.values, examples)
    elif layer.kind == MOVE:
        simple.move(layer, memory, examples, True)
    elif layer.kind == DROPOUT and drops_out:
        simple.drop_out(layer, memory, memory.values, examples, key)


@kernel
def _backward(layer: Any, memory: Memory, sgd: Sgd, examples: int, key: int) -> None:
    if layer.kind == DENSE:
        dense.backward(layer, memory, sgd, examples)
    elif layer.kind == CONVOLUTION:
        convolution.backward(layer, memory, sgd, examples)
    elif not layer.needs_errors:
        return
    elif layer.kind == RELU:
        simple.relu(layer, memory, memory.errors, examples)
    elif layer.kind == MOVE:
        simple.move(layer, memory, examples, False)
    elif layer.kind == DROPOUT:
        simple.drop_out(layer, memory, memory.errors, examples, key)


@kernel
def _loss(
    layer: Any,
    memory: Memory,
    all_targets: Address,
    rows: Address,
    scale: Address,
    examples: int,
    work: Work,
) -> float:
    total, size = 0.0, layer.output_size
    for example in range(examples):
        place = layer.outputs + example * layer.output_stride
        outputs, errors = memory.values + place, memory.errors + place
        targets, weight = all_targets + rows[example] * size, scale[example] * work.loss_factor
        if work.loss == CROSS_ENTROPY:
            total += losses.cross_entropy(outputs, targets, errors, size, weight)
        elif work.loss == BINARY_CROSS_ENTROPY:
            total += losses.binary_cross_entropy(outputs, targets, errors, size, weight)
        else:
            total += losses.squared_error(outputs, targets, errors, size, weight)
    return total * work.loss_factor
