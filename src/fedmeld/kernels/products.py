"""The Gram matrix of a tile. It needs no packing, on which BLAS spends most of its time at small n."""

from typing import Any

from fedmeld.kernels.compiler import inline, kernel
from fedmeld.kernels.memory import prefetch
from fedmeld.kernels.simd import REGISTER_BYTES, load_register, multiply_add, splat, total

_RUN = 1024  # columns summed in the tile's precision before the float64 total takes over
_PANEL_BYTES = 768 * 1024  # rows that stay in the second-level cache while all others pass by


@inline
def _accumulate(row: Any, others: Any, sums: Any) -> Any:
    return (
        multiply_add(row, others[0], sums[0]),
        multiply_add(row, others[1], sums[1]),
        multiply_add(row, others[2], sums[2]),
    )


@inline
def _add_totals(out: Any, row: int, column: int, sums: Any) -> None:
    out[row, column] += total(sums[0])
    out[row, column + 1] += total(sums[1])
    out[row, column + 2] += total(sums[2])


@inline
def _add_block(tile: Any, i: int, j: int, start: int, stop: int, ahead: int, out: Any) -> None:
    """Rows i to i + 4 against rows j to j + 3, the largest block that 16 registers hold."""
    last = len(tile) - 1
    zero = splat(0, load_register(tile, (0, 0)))
    first = second = third = fourth = (zero, zero, zero)
    for at in range(start, stop, REGISTER_BYTES // tile.itemsize):
        prefetch(ahead + at * tile.itemsize)
        others = (
            load_register(tile, (j, at)),
            load_register(tile, (min(j + 1, last), at)),
            load_register(tile, (min(j + 2, last), at)),
        )
        first = _accumulate(load_register(tile, (i, at)), others, first)
        second = _accumulate(load_register(tile, (min(i + 1, last), at)), others, second)
        third = _accumulate(load_register(tile, (min(i + 2, last), at)), others, third)
        fourth = _accumulate(load_register(tile, (min(i + 3, last), at)), others, fourth)
    _add_totals(out, i, j, first)
    _add_totals(out, i + 1, j, second)
    _add_totals(out, i + 2, j, third)
    _add_totals(out, i + 3, j, fourth)


@kernel
def add_lower_gram(tile: Any, count: int, top: int, bottom: int, upcoming: Any, out: Any) -> None:
    """Add products over the first `count` columns to rows `top` to `bottom` of a lower triangle.

    `top` is a multiple of 4. Blocks spill over the diagonal and the edge, so `out` needs
    `GRAM_MARGIN` spare rows and columns. Each row of the tile ends with a vector of zeros.
    """
    panel = _PANEL_BYTES // (_RUN * tile.itemsize)
    for start in range(0, count, _RUN):
        fetched = 0
        for left in range(0, bottom, panel):
            for i in range(max(top, left), bottom, 4):
                for j in range(left, min(left + panel, i + 4, bottom), 3):
                    # Each block fetches one row of the next tile, so memory and arithmetic overlap.
                    ahead, fetched = upcoming[min(fetched, len(upcoming) - 1)], fetched + 1
                    _add_block(tile, i, j, start, min(start + _RUN, count), ahead, out)


@kernel
def mirror_lower(square: Any, size: int) -> None:
    for left in range(0, size, 16):
        for i in range(left, size):
            for j in range(left, min(left + 16, i)):
                square[j, i] = square[i, j]
