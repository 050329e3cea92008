"""Add pointers and tiles to Numba. A tile is a small matrix that stays in the CPU's registers.

Numba's own loops do not keep a block of sums in registers, which a fast matrix product needs.
Each function here is an intrinsic: it gets its arguments' types, and returns its own signature and
a function that writes its instructions. The numbers of rows and lanes must be constants.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

# A kernel is called from compiled code only. It allocates nothing, and raises nothing.
_OPTIONS: Any = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "error_model": "numpy"}
kernel: Any = njit(**_OPTIONS)
inlined: Any = njit(forceinline=True, **_OPTIONS)  # A call would move a tile out of the registers.
_intrinsic: Any = intrinsic(prefer_literal=True)
Address = Any  # a `Pointer`, as a kernel sees it
Intrinsic = tuple[Any, Callable[..., Any]]
_INT = ir.IntType(32)


class Pointer(types.CPointer):
    """As in C, `p[i]` is the number i places further on, and `p + i` is its address."""

    def __init__(self, dtype: Any) -> None:
        super().__init__(dtype)
        self.name = f"Pointer({dtype})"


class Tile(types.Type):
    def __init__(self, dtype: Any, rows: int, lanes: int) -> None:
        self.dtype, self.rows, self.lanes = dtype, rows, lanes
        self.number = ir.FloatType() if dtype.bitwidth == 32 else ir.DoubleType()
        self.vector = ir.VectorType(self.number, lanes)
        super().__init__(f"Tile({dtype}, {rows}, {lanes})")

    def llvm_function(self, builder: Any, name: str, result: Any, *arguments: Any) -> Any:
        name = f"llvm.{name}.v{self.lanes}f{self.dtype.bitwidth}"
        return cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(result, arguments), name
        )

    def repeat(self, builder: Any, number: Any) -> Any:
        first = builder.insert_element(self.vector(ir.Undefined), number, _INT(0))
        return builder.shuffle_vector(first, first, ir.VectorType(_INT, self.lanes)(None))

    def address(self, builder: Any, start: Any, offset: Any) -> Any:
        return builder.bitcast(builder.gep(start, [offset]), self.vector.as_pointer())


register_model(Pointer)(models.PointerModel)


@register_model(Tile)
class _TileModel(models.PrimitiveModel):
    def __init__(self, manager: Any, tile: Tile) -> None:
        super().__init__(manager, tile, ir.ArrayType(tile.vector, tile.rows))


@_intrinsic
def pointer(_context: Any, array: Any) -> Intrinsic:
    """Return the address of a contiguous array's first number."""

    def write(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return context.make_array(array)(context, builder, values[0]).data

    return Pointer(array.dtype)(array), write


@_intrinsic
def _advance(_context: Any, start: Any, _offset: Any) -> Intrinsic:
    return start(start, types.int64), lambda _c, builder, _s, x: builder.gep(x[0], [x[1]])


@overload(operator.add)
def _add_to_pointer(start: Any, offset: Any) -> Any:
    def add(start: Any, offset: Any) -> Any:
        return _advance(start, offset)

    return add if isinstance(start, Pointer) else None


@_intrinsic
def rows_of(_context: Any, start: Any, _stride: Any, rows: Any) -> Intrinsic:
    """Return the addresses `start + i * stride` of so many rows."""

    def write(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        offsets = [builder.mul(values[1], values[1].type(i)) for i in range(rows.literal_value)]
        return cgutils.pack_array(builder, [builder.gep(values[0], [at]) for at in offsets])

    return types.UniTuple(start, rows.literal_value)(start, types.int64, rows), write


@_intrinsic
def rows_at(_context: Any, start: Any, table: Any, rows: Any) -> Intrinsic:
    """Return the addresses `start + table[i]` of so many rows."""

    def write(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        entries = [builder.gep(values[1], [_INT(i)]) for i in range(rows.literal_value)]
        addresses = [builder.gep(values[0], [builder.load(entry)]) for entry in entries]
        return cgutils.pack_array(builder, addresses)

    return types.UniTuple(start, rows.literal_value)(start, table, rows), write


def _addresses(builder: Any, rows: Any) -> list[Any]:
    """List the addresses of a tile's rows. A single pointer stands for one row."""
    return cgutils.unpack_tuple(builder, rows) if isinstance(rows.type, ir.ArrayType) else [rows]


def _tile_at(rows: Any, lanes: Any) -> Tile:
    if isinstance(rows, Pointer):
        return Tile(rows.dtype, 1, lanes.literal_value)
    return Tile(rows.dtype.dtype, rows.count, lanes.literal_value)


@_intrinsic
def zeros(_context: Any, like: Any, rows: Any, lanes: Any) -> Intrinsic:
    tile = Tile(like.dtype, rows.literal_value, lanes.literal_value)
    return tile(like, rows, lanes), lambda *_: ir.ArrayType(tile.vector, tile.rows)(None)


@_intrinsic
def load(_context: Any, rows: Any, _offset: Any, lanes: Any) -> Intrinsic:
    """Return the tile whose row i is `rows[i][offset : offset + lanes]`."""
    tile = _tile_at(rows, lanes)

    def write(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        places = [tile.address(builder, row, values[1]) for row in _addresses(builder, values[0])]
        return cgutils.pack_array(builder, [builder.load(place, align=4) for place in places])

    return tile(rows, types.int64, lanes), write


@_intrinsic
def column(_context: Any, rows: Any, _offset: Any, lanes: Any) -> Intrinsic:
    """Return the tile whose row i has `rows[i][offset]` in every lane."""
    tile = _tile_at(rows, lanes)

    def write(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        places = [builder.gep(row, [values[1]]) for row in _addresses(builder, values[0])]
        return cgutils.pack_array(builder, [tile.repeat(builder, builder.load(p)) for p in places])

    return tile(rows, types.int64, lanes), write


def _storing(adds: bool) -> Any:
    def store(_context: Any, tile: Any, rows: Any, _offset: Any) -> Intrinsic:
        def write(_context: Any, builder: Any, _signature: Any, values: Any) -> None:
            vectors = cgutils.unpack_tuple(builder, values[0])
            for vector, row in zip(vectors, _addresses(builder, values[1]), strict=True):
                place = tile.address(builder, row, values[2])
                total = builder.fadd(builder.load(place, align=4), vector) if adds else vector
                builder.store(total, place, align=4)

        return types.none(tile, rows, types.int64), write

    return _intrinsic(store)


# These take (tile, rows, offset), and undo `load`. Adding goes row by row, so rows may overlap.
store, add_to = _storing(adds=False), _storing(adds=True)


@_intrinsic
def store_row_sums(_context: Any, tile: Any, rows: Any, _offset: Any) -> Intrinsic:
    """Set `rows[i][offset]` to the sum of the tile's row i."""

    def write(_context: Any, builder: Any, _signature: Any, values: Any) -> None:
        add = tile.llvm_function(
            builder, "vector.reduce.fadd", tile.number, tile.number, tile.vector
        )
        vectors = cgutils.unpack_tuple(builder, values[0])
        for vector, row in zip(vectors, _addresses(builder, values[1]), strict=True):
            total = builder.call(add, [tile.number(-0.0), vector], fastmath=("reassoc",))
            builder.store(total, builder.gep(row, [values[2]]))

    return types.none(tile, rows, types.int64), write


def _lane_by_lane(operands: tuple, compute: Callable[..., Any]) -> Intrinsic:
    """Apply `compute` to the rows of tiles. As in NumPy, a number or a single row is repeated."""
    tile = max((kind for kind in operands if isinstance(kind, Tile)), key=lambda kind: kind.rows)
    kinds = [kind if isinstance(kind, Tile) else tile.dtype for kind in operands]

    def write(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        by_operand = [
            cgutils.unpack_tuple(builder, value) * (tile.rows // kind.rows)
            if isinstance(kind, Tile)
            else [tile.repeat(builder, value)] * tile.rows
            for kind, value in zip(kinds, values, strict=True)
        ]
        rows = [compute(builder, tile, *vectors) for vectors in zip(*by_operand, strict=True)]
        return cgutils.pack_array(builder, rows)

    return tile(*kinds), write


@_intrinsic
def multiply_add(_context: Any, a: Any, b: Any, c: Any) -> Intrinsic:
    """Return a * b + c."""

    def compute(builder: Any, tile: Tile, *vectors: Any) -> Any:
        return builder.call(tile.llvm_function(builder, "fmuladd", *[tile.vector] * 4), vectors)

    return _lane_by_lane((a, b, c), compute)


@_intrinsic
def where_greater(_context: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Intrinsic:
    """Return `then` in the lanes where a > b. As in PyTorch's maximum, NaN counts as greatest."""

    def compute(builder: Any, _tile: Tile, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
        is_nan = builder.fcmp_unordered("uno", a, a)
        return builder.select(builder.or_(builder.fcmp_ordered(">", a, b), is_nan), then, otherwise)

    return _lane_by_lane((a, b, then, otherwise), compute)
