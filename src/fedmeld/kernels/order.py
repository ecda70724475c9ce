"""Order statistics of a tile's columns, by a sorting network run on a register of columns at once.

A tile has one row for each of `upcoming`, and spare rows up to a whole group. `ranks` is scratch in
the tile's dtype, with room for two registers for each of the tile's rows.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numba import types

from fedmeld.kernels.compiler import inline, instruction, kernel
from fedmeld.kernels.memory import prefetch
from fedmeld.kernels.networks import GROUP, batcher
from fedmeld.kernels.simd import (
    REGISTER_BYTES,
    add,
    divide,
    load_register,
    multiply_add,
    pointer,
    register_of,
    splat,
    store,
    store_first,
    subtract,
    where_less,
    widen,
)


def _emit_network(builder: Any, network: Iterable[tuple[int, int]], sources: list[Any], targets: list[Any]) -> None:
    """Load some registers, run the network on them and store them."""
    values = [builder.load(place, align=1) for place in sources]
    for low, high in network:
        a, b = values[low], values[high]
        values[low] = builder.select(builder.fcmp_ordered("<", a, b), a, b)
        values[high] = builder.select(builder.fcmp_ordered(">", b, a), b, a)
    for value, place in zip(values, targets, strict=True):
        builder.store(value, place, align=1)


def _group_at(context: Any, builder: Any, kind: Any, ranks: Any, first: Any) -> list[Any]:
    start = builder.gep(pointer(context, builder, kind, ranks, [first.type(0)], register_of(kind)), [first])
    return [builder.gep(start, [first.type(k)]) for k in range(GROUP)]


@instruction
def _sort_group(_: Any, tile: Any, first: Any, column: Any, ranks: Any) -> Any:
    """Sort a group of rows into `ranks`, where they lie side by side rather than a page apart."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        rows = [builder.add(args[1], args[1].type(k)) for k in range(GROUP)]
        sources = [pointer(context, builder, tile, args[0], [row, args[2]], register_of(tile)) for row in rows]
        _emit_network(builder, batcher(GROUP), sources, _group_at(context, builder, ranks, args[3], args[1]))

    return types.void(tile, first, column, ranks), emit


@instruction
def _merge_groups(_: Any, ranks: Any, lower: Any, upper: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        places = [place for first in args[1:] for place in _group_at(context, builder, ranks, args[0], first)]
        _emit_network(builder, batcher(2 * GROUP, presorted=GROUP), places, places)

    return types.void(ranks, lower, upper), emit


@inline
def _lanes(array: Any) -> Any:
    return REGISTER_BYTES // array.itemsize


@inline
def _ranked(ranks: Any, rank: int) -> Any:
    return load_register(ranks, rank * _lanes(ranks))


@inline
def _pad(tile: Any, rows: int, columns: int) -> None:
    for row in range(rows, len(tile)):
        for column in range(0, columns, _lanes(tile)):
            store(tile, (row, column), splat(np.inf, load_register(tile, (0, 0))))


@inline
def _sort(tile: Any, column: int, columns: int, upcoming: Any, merges: Any, ranks: Any, row: int, offset: int) -> Any:
    """Sort one register of columns into `ranks`.

    So that memory and arithmetic overlap, it fetches a little of the next tile, from `offset` bytes
    into `row`, and returns where to go on.
    """
    groups = len(tile) // GROUP
    steps = groups + len(merges)
    lines = -(-len(upcoming) * REGISTER_BYTES // (64 * steps))
    for step in range(steps):
        if step < groups:
            _sort_group(tile, step * GROUP, column, ranks)
        else:
            _merge_groups(ranks, merges[step - groups, 0], merges[step - groups, 1])
        if row < len(upcoming):
            for _ in range(lines):
                prefetch(upcoming[row] + offset)
                offset += 64
            if offset >= columns * tile.itemsize:
                row, offset = row + 1, 0
    return row, offset


@kernel
def mean_near_median(
    tile: Any, upcoming: Any, merges: Any, ranks: Any, low: int, high: int, keep: int, out: Any
) -> None:
    """Sort each column; of ranks `low` to `high`, average the `keep` values nearest the median."""
    _pad(tile, len(upcoming), len(out))
    row = offset = 0
    for column in range(0, len(out), _lanes(tile)):
        row, offset = _sort(tile, column, len(out), upcoming, merges, ranks, row, offset)
        below, above = widen(_ranked(ranks, (low + high - 1) // 2)), widen(_ranked(ranks, (low + high) // 2))
        share = splat(1 / keep, below)
        mean = other = splat(0, below)  # two sums in turn, so that neither waits for its last addition
        # The kept values are consecutive, so exactly one of them has each rank modulo `keep`.
        for first in range(low, low + keep):
            nearest, rank = widen(_ranked(ranks, first)), first + keep
            while rank < high:
                rival = widen(_ranked(ranks, rank))
                nearest = where_less(subtract(rival, above), subtract(below, nearest), rival, nearest)
                rank += keep
            mean, other = multiply_add(share, nearest, other), mean
        store_first(out, column, add(mean, other), len(out) - column)


@inline
def _reaching(tile: Any, column: int, ranks: Any, masses: Any, goal: Any) -> Any:
    """The least value at which the mass so far reaches the goal, and the mass of all lesser values."""
    count, spare, lanes = len(masses), ranks[len(tile) * _lanes(tile) :], _lanes(tile)
    before = splat(0, goal)
    while count > 1:  # a bisection in every lane: each keeps its own half of the candidates
        half = count // 2
        probe, mass = _ranked(ranks, half - 1), splat(0, goal)
        for row in range(len(masses)):
            more = add(mass, splat(masses[row], goal))
            mass = where_less(probe, load_register(tile, (row, column)), mass, more)
        before, count = where_less(mass, goal, mass, before), count - half
        for rank in range(count):
            store(spare, rank * lanes, where_less(mass, goal, _ranked(ranks, rank + half), _ranked(ranks, rank)))
        ranks = spare
    return widen(_ranked(ranks, 0)), before


@kernel
def mean_in_window(
    tile: Any, upcoming: Any, merges: Any, ranks: Any, masses: Any, low: float, high: float,
    weights: Any, shares: Any, out: Any,
) -> None:  # fmt: skip
    """Lay each column's masses end to end, by value and then by row; average those that touch `low` to `high`.

    The average is by `weights`. Unless `shares` is empty, it gets each value's weight, or zero.
    """
    _pad(tile, len(upcoming), len(out))
    zero = splat(0, widen(load_register(tile, (0, 0))))
    start, stop = splat(low, zero), splat(high, zero)
    fetched = offset = 0
    for column in range(0, len(out), _lanes(tile)):
        fetched, offset = _sort(tile, column, len(out), upcoming, merges, ranks, fetched, offset)
        least, rising = _reaching(tile, column, ranks, masses, start)
        greatest, ending = _reaching(tile, column, ranks, masses, stop)
        weighed = total = zero
        for row in range(len(masses)):
            value, mass = widen(load_register(tile, (row, column))), splat(masses[row], zero)
            weight = splat(weights[row], zero)
            # Only values that tie with an end of the window need their place among the masses.
            rising = _by_side(value, least, rising, add(rising, mass), rising)
            weight = _by_side(value, least, zero, where_less(rising, start, zero, weight), weight)
            weight = _by_side(value, greatest, weight, where_less(ending, stop, weight, zero), zero)
            ending = _by_side(value, greatest, ending, add(ending, mass), ending)
            weighed, total = multiply_add(weight, value, weighed), add(total, weight)
            if len(shares):
                store(shares, (row, column), weight)
        store_first(out, column, divide(weighed, total), len(out) - column)


@inline
def _by_side(value: Any, edge: Any, below: Any, tied: Any, above: Any) -> Any:
    return where_less(value, edge, below, where_less(edge, value, above, tied))
