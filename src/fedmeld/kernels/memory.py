"""Reading clients' tensors in place, by address, whatever their floating dtype."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from fedmeld.kernels.compiler import inline, instruction, kernel
from fedmeld.kernels.simd import Vector, broadcast, call_llvm, emit_multiply_add, resize
from fedmeld.kernels.table import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, KIND_BITS, LANES

_BYTES = ir.IntType(8).as_pointer()
_I32, _I64 = ir.IntType(32), ir.IntType(64)
_KIND_MASK = _I64((1 << KIND_BITS) - 1)
_SHORTS, _WORDS = (ir.VectorType(ir.IntType(bits), LANES) for bits in (16, 32))
_SINGLES, _DOUBLES = (Vector(dtype, LANES).llvm for dtype in (types.float32, types.float64))

# `PyArray_DATA`: NumPy's C ABI puts the data pointer directly after the object header.
_DATA_OFFSET = object.__basicsize__


def _words(value: int) -> Any:
    return _WORDS([value] * LANES)


def _from_bfloat16(builder: Any, bits: Any) -> Any:
    return builder.bitcast(builder.shl(builder.zext(bits, _WORDS), _words(16)), _SINGLES)


def _from_float16(builder: Any, bits: Any) -> Any:
    """By integer arithmetic: LLVM's own conversion needs a runtime library on older processors."""
    bits = builder.zext(bits, _WORDS)
    magnitude = builder.and_(bits, _words(0x7FFF))
    shifted = builder.shl(magnitude, _words(13))
    finite = builder.icmp_signed("<", magnitude, _words(0x7C00))
    normal = builder.add(shifted, builder.select(finite, _words(112 << 23), _words(224 << 23)))
    tiny = builder.fmul(builder.sitofp(magnitude, _SINGLES), _SINGLES([2.0**-24] * LANES))
    is_tiny = builder.icmp_signed("<", magnitude, _words(0x400))
    unsigned = builder.select(is_tiny, builder.bitcast(tiny, _WORDS), normal)
    sign = builder.shl(builder.xor(bits, magnitude), _words(16))
    return builder.bitcast(builder.or_(unsigned, sign), _SINGLES)


_DECODERS: dict[int, tuple[Any, int, Callable[[Any, Any], Any]]] = {
    FLOAT32: (_SINGLES, 4, lambda _, value: value),
    FLOAT64: (_DOUBLES, 8, lambda _, value: value),
    FLOAT16: (_SHORTS, 2, _from_float16),
    BFLOAT16: (_SHORTS, 2, _from_bfloat16),
}


def _emit_prefetch(builder: Any, address: Any, level: int) -> None:
    """Ask for a line in that level of the cache. A hint only: any address is safe."""
    reading, locality, data = _I32(0), _I32(4 - level), _I32(1)
    target = builder.inttoptr(address, _BYTES)
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), target, reading, locality, data)


@instruction
def prefetch(_: Any, address: Any) -> Any:
    return types.void(types.int64), lambda _, builder, __, args: _emit_prefetch(builder, args[0], level=2)


@inline
def moved(cell: int, by: int) -> int:
    """The cell of a tensor's values from index `by` on."""
    return address_of(cell, by) << KIND_BITS | cell & ((1 << KIND_BITS) - 1)


@inline
def address_of(cell: int, index: int) -> int:
    kind = cell & ((1 << KIND_BITS) - 1)
    return (cell >> KIND_BITS) + index * (4 if kind == FLOAT32 else 8 if kind == FLOAT64 else 2)


def _emit_address(builder: Any, cell: Any, index: Any, itemsize: int) -> Any:
    return builder.add(builder.ashr(cell, _I64(KIND_BITS)), builder.mul(index, _I64(itemsize)))


def _emit_loop(builder: Any, kind: int, cell: Any, ahead: Any, index: Any, count: Any, work: Any) -> None:
    """Emit `work(vector, offset, lanes)` over a tensor of one kind. `lanes` is None for a full vector."""
    stored, itemsize, decode = _DECODERS[kind]
    whole = builder.and_(count, _I64(-LANES))
    quarter = builder.lshr(whole, _I64(2))
    with cgutils.for_range_slice(builder, _I64(0), whole, _I64(LANES)) as (at, step):
        # Memory serves four streams faster than one, so prefetches take the four quarters in turn.
        part = builder.mul(builder.and_(step, _I64(3)), quarter)
        wanted = builder.add(part, builder.mul(builder.lshr(step, _I64(2)), _I64(LANES)))
        for line in range(0, LANES * itemsize, 64):
            address = _emit_address(builder, ahead, builder.add(index, wanted), itemsize)
            _emit_prefetch(builder, builder.add(address, _I64(line)), level=1)
        address = _emit_address(builder, cell, builder.add(index, at), itemsize)
        work(decode(builder, builder.load(builder.inttoptr(address, stored.as_pointer()), align=1)), at, None)

    rest = builder.sub(count, whole)
    with builder.if_then(builder.icmp_signed(">", rest, _I64(0))):
        # Through a copy, so as never to read past the end of a tensor.
        tail = cgutils.alloca_once_value(builder, stored(None))
        source = builder.inttoptr(_emit_address(builder, cell, builder.add(index, whole), itemsize), _BYTES)
        cgutils.raw_memcpy(builder, builder.bitcast(tail, _BYTES), source, rest, itemsize)
        work(decode(builder, builder.load(tail)), whole, rest)


def _streamer(visit: Callable[[Any, Any, Any, Any], Any]) -> Callable[..., Any]:
    """An instruction that runs over `count` values of a cell's tensor from `index`, less `origin[column:]`.

    `visit(builder, value, place, state)` emits the work on one vector and returns the next state.
    `place` points into `target`. The last vector is filled up with zeros. The same values of the
    cell `ahead` are prefetched. An `origin` of one vector is repeated. There is one loop for each
    dtype, because a branch inside the loop keeps it below memory speed.
    """

    def stream(
        _: Any, cell: Any, ahead: Any, index: Any, count: Any, origin: Any, column: Any, target: Any, state: Any
    ) -> Any:
        exact = Vector(origin.dtype, LANES)  # the subtraction is done in the origin's precision

        def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
            origins = context.make_array(origin)(context, builder, args[4])
            targets = context.make_array(target)(context, builder, args[6])
            stride = builder.zext(builder.icmp_signed(">", origins.nitems, _I64(LANES)), _I64)
            carried = cgutils.alloca_once_value(builder, args[7])

            def work(value: Any, at: Any, lanes: Any) -> None:
                shift = builder.gep(origins.data, [builder.mul(builder.add(args[5], at), stride)])
                shift = builder.load(builder.bitcast(shift, exact.llvm.as_pointer()), align=1)
                value = resize(builder, builder.fsub(resize(builder, value, exact), shift), state)
                if lanes is not None:
                    limit = broadcast(builder, builder.trunc(lanes, _I32), LANES)
                    inside = builder.icmp_signed("<", _WORDS(list(range(LANES))), limit)
                    value = builder.select(inside, value, state.llvm(None))
                place = builder.bitcast(builder.gep(targets.data, [at]), state.llvm.as_pointer())
                builder.store(visit(builder, value, place, builder.load(carried)), carried)

            for kind in _DECODERS:
                with builder.if_then(builder.icmp_signed("==", builder.and_(args[0], _KIND_MASK), _I64(kind))):
                    _emit_loop(builder, kind, args[0], args[1], args[2], args[3], work)
            return builder.load(carried)

        return state(*[types.int64] * 4, origin, types.int64, target, state), emit

    return instruction(stream)


@_streamer
def copy_values(builder: Any, value: Any, place: Any, poison: Any) -> Any:
    """Copy into the target. The state turns from zero to NaN on a value that is not finite."""
    builder.store(value, place, align=1)
    return emit_multiply_add(builder, value, value.type(None), poison)


@_streamer
def add_multiple(builder: Any, value: Any, place: Any, coefficient: Any) -> Any:
    """Add the values times the state to the target."""
    builder.store(emit_multiply_add(builder, coefficient, value, builder.load(place, align=1)), place, align=1)
    return coefficient


@_streamer
def sum_squares(builder: Any, value: Any, _: Any, squares: Any) -> Any:
    """Add the squares to the state."""
    return emit_multiply_add(builder, value, value, squares)


@instruction
def _peek(_: Any, address: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.load(builder.inttoptr(args[0], args[0].type.as_pointer()))

    return types.int64(types.int64), emit


@kernel
def replace_ids_by_addresses(ids: Any) -> None:
    """Turn the `id` of each ndarray into its data address, which `.ctypes.data` takes a microsecond to do."""
    for k in range(len(ids)):
        ids[k] = _peek(ids[k] + _DATA_OFFSET)
