"""Products of a layer's weights with a few rows, for each client of a block.

BLAS repacks the weights for every product, which for a small batch takes longer than the arithmetic.
All arrays are float32 with a leading axis of clients.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from fedmeld.kernels.compiler import instruction, kernel
from fedmeld.kernels.simd import REGISTER_BYTES, Vector, broadcast, call_llvm, emit_multiply_add, emit_total

_LANES = REGISTER_BYTES // 4
_TALL, _WIDE = 5, 4 if REGISTER_BYTES == 64 else 2  # a tile's sums stay in registers
_VECTOR = Vector(types.float32, _LANES).llvm
_I32, _I64 = ir.IntType(32), ir.IntType(64)
_READ, _WRITTEN = (types.Array(types.float32, 3, "A", readonly=readonly) for readonly in (True, False))


class _Matrix:
    """Emits accesses to a two-dimensional array whose rows are contiguous."""

    def __init__(self, context: Any, builder: Any, kind: Any, value: Any) -> None:
        view = context.make_array(kind)(context, builder, value)
        self.builder, self._pointer = builder, partial(cgutils.get_item_pointer, context, builder, kind, view)
        self.height, self.width = cgutils.unpack_tuple(builder, view.shape)

    def item(self, row: Any, column: Any) -> Any:
        return self._pointer((row, column))

    def rows(self, first: Any, count: int) -> list[Any]:
        """Past the edge the last row stands in, so a tile there only repeats some work."""
        last = self.builder.sub(self.height, _I64(1))
        wanted = [self.builder.add(first, _I64(k)) for k in range(count)]
        return [self.builder.select(self.builder.icmp_signed("<", row, last), row, last) for row in wanted]

    def load(self, row: Any, column: Any, at_edge: bool) -> Any:
        place = self._vector(row, column)
        if not at_edge:
            return self.builder.load(place, align=1)
        name = f"llvm.masked.load.v{_LANES}f32.p0"
        return call_llvm(self.builder, name, _VECTOR, place, _I32(1), self._inside(column), _VECTOR(None))

    def store(self, value: Any, row: Any, column: Any, at_edge: bool) -> None:
        place = self._vector(row, column)
        if not at_edge:
            self.builder.store(value, place, align=1)
            return
        name = f"llvm.masked.store.v{_LANES}f32.p0"
        call_llvm(self.builder, name, ir.VoidType(), value, place, _I32(1), self._inside(column))

    def _vector(self, row: Any, column: Any) -> Any:
        return self.builder.bitcast(self.builder.gep(self.item(row, _I64(0)), [column]), _VECTOR.as_pointer())

    def _inside(self, column: Any) -> Any:
        left = broadcast(self.builder, self.builder.trunc(self.builder.sub(self.width, column), _I32), _LANES)
        return self.builder.icmp_signed("<", left.type(list(range(_LANES))), left)


class _Tile:
    def __init__(self, builder: Any) -> None:
        self.builder = builder
        self.sums = {(i, j): cgutils.alloca_once(builder, _VECTOR) for i in range(_TALL) for j in range(_WIDE)}
        for place in self.sums.values():
            builder.store(_VECTOR(None), place)

    def add(self, lefts: Sequence[Any], rights: Sequence[Any]) -> None:
        for (i, j), place in self.sums.items():
            self.builder.store(emit_multiply_add(self.builder, lefts[i], rights[j], self.builder.load(place)), place)


def _on_matrices(emit: Callable[..., None]) -> Callable[..., Any]:
    """An instruction whose arrays reach `emit` as matrices."""

    def define(_: Any, *kinds: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
            pairs = zip(signature.args[0], cgutils.unpack_tuple(builder, args[0]), strict=True)
            emit(builder, *(_Matrix(context, builder, k, v) if isinstance(k, types.Array) else v for k, v in pairs))

        return types.void(types.StarArgTuple.from_types(kinds)), generate

    return instruction(define)


@_on_matrices
def _dot_tile(builder: Any, left: _Matrix, right: _Matrix, out: _Matrix, top: Any, first: Any) -> None:
    tile, rows, others = _Tile(builder), left.rows(top, _TALL), right.rows(first, _WIDE)

    def add(at: Any, at_edge: bool) -> None:
        tile.add([left.load(row, at, at_edge) for row in rows], [right.load(row, at, at_edge) for row in others])

    whole = builder.and_(left.width, _I64(-_LANES))
    with cgutils.for_range_slice(builder, _I64(0), whole, _I64(_LANES)) as (at, _):
        add(at, at_edge=False)
    with builder.if_then(builder.icmp_signed("<", whole, left.width)):
        add(whole, at_edge=True)
    for (i, j), place in tile.sums.items():
        builder.store(emit_total(builder, builder.load(place)), out.item(rows[i], others[j]))


def _emit_product_tile(at_edge: bool, builder: Any, left: _Matrix, right: _Matrix, out: _Matrix, *scalars: Any) -> None:
    top, first, descends, rate = scalars
    tile, rows = _Tile(builder), out.rows(top, _TALL)
    columns = [builder.add(first, _I64(j * _LANES)) for j in range(_WIDE)]
    with cgutils.for_range(builder, right.height) as loop:
        lefts = [broadcast(builder, builder.load(left.item(row, loop.index)), _LANES) for row in rows]
        tile.add(lefts, [right.load(loop.index, column, at_edge) for column in columns])
    with builder.if_then(descends):  # rounded as `descend` rounds, and all read before a repeated row is written
        for (i, j), place in tile.sums.items():
            move = builder.fmul(broadcast(builder, rate, _LANES), builder.load(place))
            builder.store(builder.fsub(out.load(rows[i], columns[j], at_edge), move), place)
    for (i, j), place in tile.sums.items():
        out.store(builder.load(place), rows[i], columns[j], at_edge)


_product_tile, _edge_tile = (_on_matrices(partial(_emit_product_tile, at_edge)) for at_edge in (False, True))


@partial(kernel, signature=(_READ, _READ, _WRITTEN))
def row_dots(left: Any, right: Any, out: Any) -> None:
    """`out = left @ right.mT`, where the rows of `left` and `right` are contiguous."""
    for k in range(len(out)):
        for first in range(0, out.shape[2], _WIDE):
            for top in range(0, out.shape[1], _TALL):
                _dot_tile(left[k], right[k], out[k], top, first)


@partial(kernel, signature=(_READ, _READ, _WRITTEN, types.boolean, types.float32))
def product(left: Any, right: Any, out: Any, descends: bool, rate: float) -> None:
    """`out = left @ right`, or `out -= rate · left @ right`, where the rows of `right` and `out` are contiguous."""
    span = _WIDE * _LANES
    whole = out.shape[2] // span * span
    for k in range(len(out)):
        for top in range(0, out.shape[1], _TALL):
            for first in range(0, whole, span):
                _product_tile(left[k], right[k], out[k], top, first, descends, rate)
            if whole < out.shape[2]:
                _edge_tile(left[k], right[k], out[k], top, whole, descends, rate)
