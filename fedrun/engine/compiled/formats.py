"""The constants and records that the kernels share with the Python code around them."""

from typing import Any, NamedTuple

import numpy as np

DENSE, CONVOLUTION, RELU, DROPOUT, MOVE = range(5)  # the kinds of layer
NO_LOSS, CROSS_ENTROPY, BINARY_CROSS_ENTROPY, SQUARED_ERROR = range(4)

# The shapes of tiles. Each takes 10 or 12 of the 16 vector registers of AVX2.
LANES = 8
TILE_ROWS, TILE_LANES = 6, 16  # of a matrix product
DOT_ROWS = 5  # of a dense layer's forward pass, which has two tiles of LANES
TALL_ROWS = 10  # with LANES, for a convolution's few channels and for its patches

# Each place is an index into one of the arrays of `Memory`.
LAYER = np.dtype(
    [
        (name, np.int64)
        for name in (
            "kind",
            *("inputs", "input_size", "input_stride"),  # the place, and the numbers of each example
            *("outputs", "output_size", "output_stride"),
            *("weights", "weight_stride"),  # There is a row for each output, or output channel.
            "has_bias",
            "needs_errors",  # whether an earlier layer has weights
            # A convolution, with the max-pooling that follows it. The last seven are tables.
            "channels",
            "winners",  # the place of the position from which each pooled value was taken
            "block",  # the number of examples whose inputs fit in the cache together
            "list_length",  # room for the errors that one position can get
            "positions",  # where each position's patch begins in the inputs
            "taps",  # where each number of a patch lies, from there
            "vectors",  # the same for each LANES numbers of a row of the weights
            "columns",  # each tap's place in a row of the weights, and then that of the bias
            "unused",  # the other places in such a row, which stay 0
            "corners",  # the first position of each pooling window
            "window",  # a window's positions, from there
            # Tables of a move. Dropout has the first, with PyTorch's index of each number.
            *("sources", "destinations"),
            *("first_counter", "threshold"),  # of dropout; see `keyed_dropout`
        )
    ]
    + [("factor", np.float64)]  # on what a move moves, and on what dropout keeps
)


class Memory(NamedTuple):
    """What one thread works in. Python gives arrays, and the layers get pointers to them."""

    tables: Any  # lists of integers, each with its length in front
    values: Any  # the inputs and outputs of all layers, for a batch
    errors: Any  # laid out as the values are
    scratch: Any
    integers: Any  # more scratch memory
    # One client's `Vectors`, padded to whole tiles.
    weights: Any
    velocity: Any  # It takes the gradient instead, if no step is taken.
    offset: Any
    total: Any


class Vectors(NamedTuple):
    """Flat vectors with a row for each client. One without rows is not used."""

    weights: np.ndarray
    velocity: np.ndarray  # that of momentum
    offset: np.ndarray  # It is added to the gradient. A single row serves all clients.
    total: np.ndarray  # the sum of the weights after each step
    gradient: np.ndarray  # It is written if no step is taken.


class Sgd(NamedTuple):
    """One client's optimiser."""

    lr: Any
    momentum: Any
    decay: Any
    is_nesterov: bool
    has_offset: bool
    has_total: bool
    only_gradient: bool


class Steps(NamedTuple):
    """The clients' batches. All arrays are contiguous."""

    x: np.ndarray  # [examples, features]
    targets: np.ndarray  # [examples, outputs]
    rows: np.ndarray  # [steps, clients, batch size]; indices into those two
    scale: np.ndarray  # [steps, clients, batch size]; each example's weight in the gradient
    lengths: np.ndarray  # [steps, clients]; the number of examples, or 0 for no step
    keys: np.ndarray  # [steps, clients]; they seed the dropout masks
    feature_errors: np.ndarray  # [examples, features] or empty; added at the last layer's inputs


class Work(NamedTuple):
    """What is done for each batch. With a loss, that is a whole step, and otherwise one pass."""

    forward: bool = False
    drops_out: bool = True
    loss: int = NO_LOSS
    loss_factor: float = 1.0
    backward: bool = False
    lr: float = 0.0
    momentum: float = 0.0
    is_nesterov: bool = False
