"""The kernels that read the clients' tensors: copy a tile, add rows up, measure rows.

Each takes a table's `cells` and `starts`, and works on coordinates `start` to `stop`. An `origin`
holds a value for each of them and a vector of padding, or only one vector, of zeros.
"""

from typing import Any

import numpy as np

from fedmeld.kernels.compiler import inline, kernel
from fedmeld.kernels.memory import add_multiple, address_of, copy_values, moved, sum_squares
from fedmeld.kernels.simd import load, splat, store, total
from fedmeld.kernels.table import BLOCK, LANES


@inline
def _tensors(starts: Any, start: int, stop: int) -> tuple[int, int]:
    """The range of tensors that hold coordinates `start` to `stop`."""
    first, last = 0, len(starts) - 1
    while last - first > 1:
        middle = (first + last) // 2
        if starts[middle] <= start:
            first = middle
        else:
            last = middle
    while starts[last] < stop:
        last += 1
    return first, last


@inline
def _piece(starts: Any, tensor: int, start: int, stop: int) -> tuple[int, int, int]:
    """Where a tensor meets a range: the offset in the tensor, the length, the offset in the range."""
    begin = max(starts[tensor], start)
    return begin - starts[tensor], min(starts[tensor + 1], stop) - begin, begin - start


@inline
def _next(row: int, rows: int) -> tuple[int, int]:
    """The row that is read after this one, and how many coordinates further on."""
    return (row + 1, 0) if row + 1 < rows else (0, BLOCK)


@kernel
def gather(cells: Any, starts: Any, start: int, stop: int, origin: Any, tile: Any, upcoming: Any) -> bool:
    """Set `tile[row] = row - origin`, followed by a vector of zeros. True if all is finite.

    `upcoming[row]` becomes the address where the row goes on, for the next kernel to prefetch.
    """
    first, last = _tensors(starts, start, stop)
    poison = zero = splat(0, load(tile, (0, 0)))
    lead = 1 + BLOCK // (stop - start + 1)
    for row in range(len(cells)):
        ahead = min(row + lead, len(cells) - 1)
        for t in range(first, last):
            index, count, at = _piece(starts, t, start, stop)
            poison = copy_values(cells[row, t], cells[ahead, t], index, count, origin, at, tile[row, at:], poison)
        store(tile, (row, stop - start), zero)
        upcoming[row] = address_of(cells[row, last - 1], stop - starts[last - 1])
    return bool(total(poison) == 0)


@kernel
def combine(
    cells: Any, starts: Any, start: int, stop: int, origin: Any,
    bounds: Any, rows: Any, coefficients: Any, sums: Any, out: Any,
) -> bool:  # fmt: skip
    """Set `out[g] = origin + Σ coefficient · (row - origin)` over each group g, in float64.

    Group g is entries `bounds[g]` to `bounds[g + 1]` of `rows` and `coefficients`. `sums` is scratch
    for one block. True if all of `out` is finite.
    """
    finite = True
    sums = sums[-np.int64(sums.ctypes.data) % 64 // 8 :]  # vectors that straddle cache lines are slow
    zero = splat(0, load(origin, 0))
    for low in range(start, stop, BLOCK):
        high = min(low + BLOCK, stop)
        first, last = _tensors(starts, low, high)
        for group in range(len(bounds) - 1):
            for at in range(0, high - low + LANES, LANES):
                store(sums, at, zero)
            for entry in range(bounds[group], bounds[group + 1]):
                row, (following, skip) = rows[entry], _next(entry, len(rows))
                coefficient = splat(coefficients[entry], zero)
                for t in range(first, last):
                    index, count, at = _piece(starts, t, low, high)
                    column = low - start + at
                    ahead = moved(cells[rows[following], t], skip)
                    add_multiple(cells[row, t], ahead, index, count, origin, column, sums[at:], coefficient)
            result, shift = out[group, low - start :], origin[low - start :]
            for k in range(high - low):
                result[k] = sums[k] + shift[k] if len(origin) > LANES else sums[k]
                finite &= abs(result[k]) < np.inf
    return finite


@kernel
def add_squares(cells: Any, starts: Any, start: int, stop: int, origin: Any, out: Any) -> None:
    """Add `‖row - origin‖²` to `out[row]`, in float64."""
    for low in range(start, stop, BLOCK):
        high = min(low + BLOCK, stop)
        first, last = _tensors(starts, low, high)
        for row in range(len(cells)):
            squares, (following, skip) = splat(0, load(origin, 0)), _next(row, len(cells))
            for t in range(first, last):
                index, count, at = _piece(starts, t, low, high)
                column = low - start + at
                ahead = moved(cells[following, t], skip)
                squares = sum_squares(cells[row, t], ahead, index, count, origin, column, origin, squares)
            out[row] += total(squares)


@kernel
def descend(w: Any, direction: Any, rate: Any) -> None:
    """`w -= rate · direction` in one pass, for which NumPy needs two."""
    for k in range(len(w)):
        w[k] -= rate * direction[k]
