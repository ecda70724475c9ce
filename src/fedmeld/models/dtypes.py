"""Which dtypes merge, which one a result takes, and whether values fit it."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from operator import attrgetter

import numpy as np

from fedmeld.errors import ModelError
from fedmeld.models.quantised import is_code, refusal
from fedmeld.models.tensors import FLOAT32, FLOAT64, DType, Tensor, chunks, is_floating, largest

_dtype = attrgetter("dtype")


def dtypes_of(tensors: Sequence[Tensor]) -> tuple[DType, ...]:
    return tuple(map(_dtype, tensors))


def majority_dtypes(models: Iterable[Sequence[Tensor]]) -> tuple[DType, ...]:
    """For each tensor, the dtype of most models, so that a few can neither widen nor narrow the result."""
    kinds = Counter(map(dtypes_of, models))
    columns = list(zip(*map(as_numbers, kinds), strict=True))
    chosen = {column: _majority_dtype(column, kinds.values()) for column in set(columns)}
    return tuple(chosen[column] for column in columns)


def _majority_dtype(given: Sequence[DType], counts: Iterable[int]) -> DType:
    """Without a majority, the narrowest dtype that holds more than half."""
    floats: Counter[DType] = Counter()
    integers: Counter[DType] = Counter()
    for dtype, count in zip(given, counts, strict=True):
        if _is_supported(dtype):
            (floats if is_floating(dtype) else integers)[dtype] += count
    votes = max(floats, integers, key=Counter.total)
    if not votes:
        return given[0]  # which is refused later, by the tensor's name
    [(usual, count)] = votes.most_common(1)
    if 2 * count > votes.total():
        return usual
    widths = sorted(dtype.itemsize for dtype in votes.elements())
    held = [dtype for dtype in votes if dtype.itemsize <= widths[len(widths) // 2]]
    return np.result_type(*held) if votes is integers else FLOAT64 if FLOAT64 in held else FLOAT32


def as_numbers(dtypes: tuple[DType, ...]) -> tuple[DType, ...]:
    """A model with no floating tensor at all is plain numbers."""
    if all(dtype.kind in "iub" for dtype in dtypes):
        return (FLOAT64,) * len(dtypes)
    return tuple(dtype if dtype.isnative else dtype.newbyteorder() for dtype in dtypes)


def _is_supported(dtype: DType) -> bool:
    return is_floating(dtype) or dtype.kind in "iub"


def check_supported(name: str, dtype: DType) -> None:
    if dtype.itemsize == 1 and is_code(dtype.name, name):
        raise refusal(f"tensor {name!r:.80} is {dtype}")
    if not _is_supported(dtype):
        held = "text or other objects" if dtype.kind in "OUS" else str(dtype)
        raise ModelError(f"tensor {name!r} holds {held}; only floats of 16 to 64 bits, integers and booleans merge")


def holds(dtype: DType, tensor: Tensor) -> bool:
    if not is_floating(dtype):
        with np.errstate(invalid="ignore"):
            return all(np.array_equal(values.astype(dtype), values) for values in chunks(tensor))
    if dtype == FLOAT64 or (is_floating(tensor.dtype) and largest(tensor.dtype) <= largest(dtype)):
        return True
    extremes = (max(float(values.max()), -float(values.min())) for values in chunks(tensor))
    return not any(largest(dtype) < extreme < math.inf for extreme in extremes)  # NaN and infinity are found later
