"""Order statistics of a tile's columns, by a sorting network run on a register of columns at once."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numba import types

from fedmeld.kernels.compiler import inline, instruction, kernel
from fedmeld.kernels.memory import prefetch
from fedmeld.kernels.networks import GROUP, batcher
from fedmeld.kernels.simd import (
    REGISTER_BYTES,
    load_register,
    multiply_add,
    pointer,
    register_of,
    splat,
    store,
    subtract,
    where_less,
    widen,
)


def _unrolled(network: Iterable[tuple[int, int]]) -> Callable[..., Any]:
    """An instruction that loads groups of rows, runs the network in registers and stores them."""
    pairs = list(network)

    def run(_: Any, tile: Any, groups: Any, column: Any) -> Any:
        def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
            firsts = [builder.extract_value(args[1], g) for g in range(len(groups))]
            rows = [builder.add(first, first.type(k)) for first in firsts for k in range(GROUP)]
            places = [pointer(context, builder, tile, args[0], [row, args[2]], register_of(tile)) for row in rows]
            values = [builder.load(place, align=1) for place in places]
            for low, high in pairs:
                a, b = values[low], values[high]
                values[low] = builder.select(builder.fcmp_ordered("<", a, b), a, b)
                values[high] = builder.select(builder.fcmp_ordered(">", b, a), b, a)
            for value, place in zip(values, places, strict=True):
                builder.store(value, place, align=1)

        return types.void(tile, groups, column), emit

    return instruction(run)


_sort_group = _unrolled(batcher(GROUP))
_merge_groups = _unrolled(batcher(2 * GROUP, presorted=GROUP))


@inline
def _ranked(tile: Any, rank: int, column: int) -> Any:
    return widen(load_register(tile, (rank, column)))


@kernel
def mean_near_median(
    tile: Any, upcoming: Any, merges: Any, low: int, high: int, keep: int, spare: Any, out: Any
) -> None:
    """Sort each column; of ranks `low` to `high`, average the `keep` values nearest the median.

    The tile has one row for each of `upcoming`, and spare rows up to a whole group. `spare` is scratch for one vector.
    """
    lanes = REGISTER_BYTES // tile.itemsize
    groups = len(tile) // GROUP
    steps = groups + len(merges)
    lines = -(-len(upcoming) * REGISTER_BYTES // (64 * steps))
    row = offset = 0
    for column in range(0, len(out), lanes):
        for padding in range(len(upcoming), len(tile)):
            store(tile, (padding, column), splat(np.inf, load_register(tile, (0, column))))
        for step in range(steps):
            if step < groups:
                _sort_group(tile, (step * GROUP,), column)
            else:
                _merge_groups(tile, (merges[step - groups, 0], merges[step - groups, 1]), column)
            if row < len(upcoming):  # fetch a little of the next tile, so memory and arithmetic overlap
                for _ in range(lines):
                    prefetch(upcoming[row] + offset)
                    offset += 64
                if offset >= len(out) * tile.itemsize:
                    row, offset = row + 1, 0

        below = _ranked(tile, (low + high - 1) // 2, column)
        above = _ranked(tile, (low + high) // 2, column)
        mean, share = splat(0, below), splat(1 / keep, below)
        # The kept values are consecutive, so exactly one of them has each rank modulo `keep`.
        for first in range(low, low + keep):
            nearest = _ranked(tile, first, column)
            rank = first + keep
            while rank < high:
                rival = _ranked(tile, rank, column)
                nearest = where_less(subtract(rival, above), subtract(below, nearest), rival, nearest)
                rank += keep
            mean = multiply_add(share, nearest, mean)

        if column + lanes <= len(out):
            store(out, column, mean)
        else:
            store(spare, 0, mean)
            for k in range(len(out) - column):
                out[column + k] = spare[k]
