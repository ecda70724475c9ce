"""Vector values for numba, whose own vectoriser cannot hold them in registers across a loop."""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from fedmeld.kernels.compiler import instruction
from fedmeld.kernels.table import LANES

_FEATURES = numba.config.CPU_FEATURES
if _FEATURES is None:
    _FEATURES = binding.get_host_cpu_features().flatten()
REGISTER_BYTES = 64 if "+avx512f" in _FEATURES else 32 if "+avx" in _FEATURES else 16

_I32 = ir.IntType(32)


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"{dtype}x{lanes}")

    @property
    def llvm(self) -> Any:
        return ir.VectorType(ir.FloatType() if self.dtype.bitwidth == 32 else ir.DoubleType(), self.lanes)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.llvm)


def register_of(array: Any) -> Vector:
    return Vector(array.dtype, 8 * REGISTER_BYTES // array.dtype.bitwidth)


def pointer(context: Any, builder: Any, kind: Any, array: Any, index: Any, vector: Vector) -> Any:
    """A pointer to the vector that starts at `array[index]`."""
    if not isinstance(index, list):
        index = cgutils.unpack_tuple(builder, index) if kind.ndim > 1 else [index]
    view = context.make_array(kind)(context, builder, array)
    item = cgutils.get_item_pointer(context, builder, kind, view, index)
    return builder.bitcast(item, vector.llvm.as_pointer())


def broadcast(builder: Any, scalar: Any, lanes: int) -> Any:
    single = builder.insert_element(ir.VectorType(scalar.type, lanes)(None), scalar, _I32(0))
    return builder.shuffle_vector(single, single, ir.VectorType(_I32, lanes)(None))


def resize(builder: Any, value: Any, target: Vector) -> Any:
    if value.type == target.llvm:
        return value
    convert = builder.fpext if target.dtype.bitwidth == 64 else builder.fptrunc
    return convert(value, target.llvm)


def call_llvm(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def emit_multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call_llvm(builder, f"llvm.fmuladd.v{a.type.count}{a.type.element.intrinsic_name}", a.type, a, b, c)


def _loader(vector_of: Callable[[Any], Vector]) -> Callable[..., Any]:
    def load(_: Any, array: Any, index: Any) -> Any:
        vector = vector_of(array)

        def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
            return builder.load(pointer(context, builder, array, args[0], args[1], vector), align=1)

        return vector(array, index), emit

    return instruction(load)


load = _loader(lambda array: Vector(array.dtype, LANES))
load_register = _loader(register_of)


@instruction
def store(_: Any, array: Any, index: Any, value: Vector) -> Any:
    """Write a vector at `array[index]`, rounded to the array's dtype."""
    vector = Vector(array.dtype, value.lanes)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        target = pointer(context, builder, array, args[0], args[1], vector)
        builder.store(resize(builder, args[2], vector), target, align=1)

    return types.void(array, index, value), emit


@instruction
def store_first(_: Any, array: Any, index: Any, value: Vector, count: Any) -> Any:
    """As `store`, but no more than `count` lanes, for an array that has no padding."""
    vector = Vector(array.dtype, value.lanes)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        target, rounded = pointer(context, builder, array, args[0], args[1], vector), resize(builder, args[2], vector)
        with builder.if_else(builder.icmp_signed(">=", args[3], args[3].type(value.lanes)), True) as (whole, part):
            with whole:
                builder.store(rounded, target, align=1)
            with part:
                copy = cgutils.alloca_once(builder, vector.llvm)
                builder.store(rounded, copy)
                cgutils.raw_memcpy(builder, target, copy, args[3], array.dtype.bitwidth // 8)

    return types.void(array, index, value, types.int64), emit


@instruction
def splat(_: Any, scalar: Any, like: Vector) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return broadcast(builder, context.cast(builder, args[0], scalar, like.dtype), like.lanes)

    return like(scalar, like), emit


@instruction
def widen(_: Any, value: Vector) -> Any:
    wide = Vector(types.float64, value.lanes)
    return wide(value), lambda _, builder, __, args: resize(builder, args[0], wide)


@instruction
def multiply_add(_: Any, a: Vector, b: Vector, c: Vector) -> Any:
    return a(a, b, c), lambda _, builder, __, args: emit_multiply_add(builder, *args)


def emit_total(builder: Any, value: Any) -> Any:
    """The sum of the lanes, added pairwise in a fixed order."""
    while lanes := value.type.count // 2:
        halves = [ir.VectorType(_I32, lanes)(list(range(k, k + lanes))) for k in (0, lanes)]
        value = builder.fadd(*(builder.shuffle_vector(value, value, h) for h in halves))
    return builder.extract_element(value, _I32(0))


@instruction
def total(_: Any, value: Vector) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return context.cast(builder, emit_total(builder, args[0]), value.dtype, types.float64)

    return types.float64(value), emit


@instruction
def where_less(_: Any, a: Vector, b: Vector, yes: Vector, no: Vector) -> Any:
    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", args[0], args[1]), args[2], args[3])

    return yes(a, b, yes, no), emit


def _arithmetic(operation: str) -> Callable[..., Any]:
    def define(_: Any, a: Vector, b: Vector) -> Any:
        return a(a, b), lambda _, builder, __, args: getattr(builder, operation)(*args)

    return instruction(define)


add, subtract, divide = map(_arithmetic, ("fadd", "fsub", "fdiv"))
