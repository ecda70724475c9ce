"""Putting a tensor that was saved in another order, such as transposed, into C order in bounded memory."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from fedmeld.files.disk import FileTensor, Source, Spool
from fedmeld.models.tensors import CHUNK_BYTES, Array, DType

_BLOCK_BYTES = 2 * CHUNK_BYTES


def in_c_order(tensor: FileTensor, strides: Sequence[int], spool: Spool) -> FileTensor:
    """The tensor that starts there with these strides, counted in values: itself, or a copy in the spool."""
    shape = tensor.shape
    if 0 in shape or all(n == 1 or strides[axis] == math.prod(shape[axis + 1 :]) for axis, n in enumerate(shape)):
        return tensor
    steps = [stride * tensor.dtype.itemsize for stride in strides]
    return spool.store(shape, tensor.dtype, _blocks(tensor.source, tensor.offset, shape, steps, tensor.dtype))


def _blocks(source: Source, offset: int, shape: Sequence[int], steps: Sequence[int], dtype: DType) -> Iterator[Array]:
    row_bytes = math.prod(shape[1:]) * dtype.itemsize
    rows = max(_BLOCK_BYTES // row_bytes, 1)
    for first in range(0, shape[0], rows):
        if row_bytes > _BLOCK_BYTES:
            yield from _blocks(source, offset + first * steps[0], shape[1:], steps[1:], dtype)
        else:
            block = np.empty((min(rows, shape[0] - first), *shape[1:]), dtype)
            _gather(source, offset + first * steps[0], steps, block)
            yield block


def _gather(source: Source, offset: int, steps: Sequence[int], out: Array) -> None:
    """Fill `out`, halving it until its values lie within a block of each other."""
    reaches = [(n - 1) * step for n, step in zip(out.shape, steps, strict=True)]
    if sum(reaches) < _BLOCK_BYTES:
        out[...] = np.ndarray(out.shape, out.dtype, source.read(offset, sum(reaches) + out.itemsize).data, 0, steps)
        return
    axis = reaches.index(max(reaches))
    half = out.shape[axis] // 2
    for skipped, part in zip((0, half), np.split(out, [half], axis), strict=True):
        _gather(source, offset + skipped * steps[axis], steps, part)
