"""Sorting networks, as lists of the pairs to compare."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

GROUP = 8
"""Rows sorted together. Two groups fit the vector registers, so the network pairs whole groups."""


def batcher(size: int, presorted: int = 1) -> Iterator[tuple[int, int]]:
    """Batcher's odd-even merge sort for `size` items, given sorted runs of length `presorted`."""
    run = presorted
    while run < size:
        gap = run
        while gap:
            for first in range(gap % run, size - gap, 2 * gap):
                for low in range(first, min(first + gap, size - gap)):
                    if low // (2 * run) == (low + gap) // (2 * run):
                        yield low, low + gap
            gap //= 2
        run *= 2


@lru_cache(maxsize=32)
def group_merges(count: int, low: int, high: int, in_order: bool) -> NDArray[np.int64]:
    """The pairs of groups to merge, by first row, so that the values of ranks `low` to `high` come to those rows.

    Unless they must be `in_order`, it is enough to get both ends right: the rest then lie between.
    """
    first, last = low // GROUP, (high - 1) // GROUP
    needed = set(range(first, last + 1)) if in_order else {first, last}
    merges = []
    for pair in reversed(list(batcher(-(-count // GROUP)))):
        if not needed.isdisjoint(pair):
            needed.update(pair)
            merges.append(pair)
    return GROUP * np.array(merges[::-1], np.int64).reshape(-1, 2)
