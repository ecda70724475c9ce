"""The subset of least diameter, as a vertex cover.

Join two rows if they are farther apart than some limit. A subset fits within the limit exactly if the
rows left out cover every edge. Sets of rows are the bits of an integer.
"""

from collections.abc import Iterator

import numpy as np

from fedmeld.errors import RoundError
from fedmeld.models.tensors import Array

MOST_VISITS = 20_000_000


def _members(rows: int) -> Iterator[int]:
    while rows:
        lowest = rows & -rows
        yield lowest.bit_length() - 1
        rows ^= lowest


class _Search:
    def __init__(self, distances: Array) -> None:
        self.distances, self.everyone = distances, (1 << len(distances)) - 1
        self.edges: list[int] = []
        self.visits = 0

    def join_beyond(self, limit: float) -> None:
        packed = np.packbits(self.distances > limit, axis=1, bitorder="little")
        self.edges = [int.from_bytes(row.tobytes(), "little") for row in packed]

    def cover(self, rows: int, most: int) -> int | None:
        """At most that many of the rows that cover every edge among them, if there are such."""
        branches = [(rows, 0)]
        while branches:
            rows, taken, degrees = self._reduced(*branches.pop(), most)
            spare = most - taken.bit_count()
            if spare >= 0 and not degrees:
                return taken
            if spare > 0 and self._least_cover(rows, degrees) <= spare:
                # Either the busiest row is in the cover, or all its neighbours are.
                busiest = max(degrees, key=degrees.__getitem__)
                others, neighbours = rows ^ 1 << busiest, self.edges[busiest] & rows
                branches += [(others ^ neighbours, taken | neighbours), (others, taken | 1 << busiest)]
        return None

    def _reduced(self, rows: int, taken: int, most: int) -> tuple[int, int, dict[int, int]]:
        """Make every choice that is forced or costs nothing."""
        while True:
            self._charge(rows)
            before, degrees = rows, {}
            for row in _members(rows):
                if not rows >> row & 1:
                    continue
                neighbours, spare = self.edges[row] & rows, most - taken.bit_count()
                degrees[row] = neighbours.bit_count()
                if spare < 0:
                    return rows, taken, degrees
                if degrees[row] > spare:
                    rows, taken = rows ^ 1 << row, taken | 1 << row
                elif degrees[row] <= 1:
                    rows, taken = rows ^ 1 << row ^ neighbours, taken | neighbours
            if rows == before:
                return rows, taken, degrees

    def _least_cover(self, rows: int, degrees: dict[int, int]) -> int:
        """A lower bound: split the rows into cliques, of each of which a cover spares at most one."""
        self._charge(rows)
        needed = 0
        for row in sorted(degrees, key=degrees.__getitem__):
            if rows >> row & 1:
                rows ^= 1 << row
                joined = self.edges[row] & rows
                while joined:
                    member = min(_members(joined), key=degrees.__getitem__)
                    rows, joined, needed = rows ^ 1 << member, joined & self.edges[member], needed + 1
        return needed

    def _charge(self, rows: int) -> None:
        self.visits += rows.bit_count() * (1 + len(self.edges) // 1024)
        if self.visits > MOST_VISITS:
            raise RoundError(
                f"mda's exact search among {len(self.edges)} updates passed its limit of {MOST_VISITS:,} steps. "
                "Put bucketing first, lower f, or use multi_krum."
            )


def least_diameter(distances: Array, f: int) -> list[int]:
    """The first subset of n − f rows, in lexicographic order, with the least diameter."""
    search, keep = _Search(distances), len(distances) - f
    # Every member has n − f rows within the diameter, and the rows with the nearest such make a subset.
    reach = np.array([np.partition(row, keep - 1)[keep - 1] for row in distances])
    central = np.argsort(reach, kind="stable")[:keep]
    highest = max(distances[row, central].max() for row in central)
    limits = np.unique(distances[(distances >= reach[central[-1]]) & (distances <= highest)])
    low, high = 0, len(limits) - 1
    while low < high:
        search.join_beyond(limits[middle := (low + high) // 2])
        low, high = (middle + 1, high) if search.cover(search.everyone, f) is None else (low, middle)

    search.join_beyond(limits[low])
    undecided, dropped, kept = search.everyone, 0, list[int]()
    cover = search.cover(undecided, f) or 0
    for row in range(len(distances)):
        if undecided >> row & 1 and len(kept) < keep:
            undecided ^= 1 << row
            neighbours = search.edges[row] & undecided
            if cover >> row & 1:  # the cover in hand drops this row; is there one that keeps it?
                other = search.cover(undecided ^ neighbours, f - (dropped | neighbours).bit_count())
                if other is None:
                    dropped |= 1 << row
                    continue
                cover = other
            kept.append(row)
            undecided, dropped = undecided ^ neighbours, dropped | neighbours
    return kept
