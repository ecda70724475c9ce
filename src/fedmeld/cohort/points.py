"""Points that any back end can use: offsets from another point, and pieces of points."""

from bisect import bisect, bisect_left
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter

import numpy as np

from fedmeld.cohort.passes import NonFiniteError, Point, Rows, Span, overlaps, spans
from fedmeld.kernels import threads
from fedmeld.models.tensors import Array, DType

_SAMPLE_RUN = 32
_MOST_SAMPLE_VALUES = 256 * 1024


def _store(values: Array, out: Array) -> None:
    out[:] = values
    if not np.isfinite(out).all():
        raise NonFiniteError


def difference(point: Point, origin: Point | None, dtype: DType) -> Array:
    """`point - origin` as a plain vector."""
    vector = np.empty(point.size, dtype)

    def fill(span: Span) -> None:
        _store(point.read(*span) - (origin.read(*span) if origin else 0), vector[slice(*span)])

    threads.run(fill, spans(0, point.size, point.span))
    return vector


def sample[R: Rows](
    tiles: Callable[[R, None, int, int], Iterator[tuple[slice, Array]]], matrix: R, columns: int
) -> Array:
    """A fixed sample of about that many coordinates, in runs spread evenly over the model."""
    runs = max(min(columns, _MOST_SAMPLE_VALUES // matrix.rows) // _SAMPLE_RUN, 2)
    if matrix.size <= runs * _SAMPLE_RUN:
        ranges = [(0, matrix.size)] if matrix.size else []
    else:  # none reaches the last coordinate, which would mark the rows as wholly seen
        starts = [(matrix.size - _SAMPLE_RUN) * (2 * run + 1) // (2 * runs) for run in range(runs)]
        ranges = [(start, start + _SAMPLE_RUN) for start in starts]
    pieces = [tile.copy() for span in ranges for _, tile in tiles(matrix, None, *span)]
    return np.hstack(pieces) if pieces else np.zeros((matrix.rows, 1))


class Offset(Point):
    """Another point, or zero, plus `delta(start, stop)`."""

    def __init__(
        self,
        origin: Point | None,
        delta: Callable[[int, int], Array],
        like: Rows | Point,
        shares: Callable[[], Array],
    ) -> None:
        self.origin, self.delta, self._shares = origin, delta, shares
        self.size, self.span = like.size, like.span

    def write(self, start: int, stop: int, out: Array) -> None:
        delta = self.delta(start, stop)
        _store(self.origin.read(start, stop) + delta if self.origin else delta, out)

    def shares(self) -> Array:
        return self._shares()


class Excerpt(Point):
    """Some ranges of a point, end to end."""

    def __init__(self, whole: Point, ranges: Sequence[Span]) -> None:
        self.whole, self.ranges = whole, ranges
        self.size, self.span = sum(stop - start for start, stop in ranges), whole.span

    def write(self, start: int, stop: int, out: Array) -> None:
        for low, high, shift in overlaps(self.ranges, start, stop):
            self.whole.write(low + shift, high + shift, out[low - start : high - start])

    def shares(self) -> Array:
        return self.whole.shares()


class Joined(Point):
    """The reverse of `Excerpt`: points that each fill their own ranges."""

    def __init__(self, points: Sequence[Point], ranges: Sequence[Sequence[Span]], like: Rows) -> None:
        self.points, self.size, self.span = points, like.size, like.span
        self.pieces = sorted(
            (low + shift, high + shift, shift, place)
            for place, own in enumerate(ranges)
            for low, high, shift in overlaps(own, 0, points[place].size)
        )

    def write(self, start: int, stop: int, out: Array) -> None:
        first = bisect(self.pieces, start, key=itemgetter(1))
        for begin, end, shift, place in self.pieces[first : bisect_left(self.pieces, stop, key=itemgetter(0))]:
            low, high = max(begin, start), min(end, stop)
            self.points[place].write(low - shift, high - shift, out[low - start : high - start])

    def shares(self) -> Array:
        """Each point counts by its size."""
        each = np.abs([point.shares() for point in self.points])
        totals = each.sum(axis=1)
        shares: Array = [point.size for point in self.points] / np.where(totals, totals, 1) @ each
        return shares
