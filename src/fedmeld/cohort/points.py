"""Points that are not sums of rows: order statistics, and offsets from another point."""

from collections.abc import Callable

import numpy as np

from fedmeld import kernels
from fedmeld.cohort.matrix import Matrix, NonFiniteError, Point, Span, spans
from fedmeld.cohort.passes import sample
from fedmeld.kernels import threads
from fedmeld.kernels.networks import GROUP, group_merges
from fedmeld.kernels.table import LANES
from fedmeld.models.tensors import FLOAT64, Array, DType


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


class Ranked(Point):
    """In each coordinate, of the values ranked `low` to `high`, the mean of the `keep` nearest the median."""

    def __init__(self, matrix: Matrix, low: int, high: int, keep: int) -> None:
        self.matrix, self.low, self.high, self.keep = matrix, low, high, keep
        self.size, self.span = matrix.size, matrix.span

    def write(self, start: int, stop: int, out: Array) -> None:
        rows, ranks = self.matrix.rows, (self.low, self.high, self.keep)
        merges, spare = group_merges(rows, self.low, self.high), np.empty(LANES)
        padded_rows = -(-rows // GROUP) * GROUP
        for low, high, tile, upcoming in self.matrix.tiles(start, stop, None, self.matrix.precision, padded_rows):
            kernels.mean_near_median(tile, upcoming, merges, *ranks, spare, out[low - start : high - start])
            if tile.dtype != self.matrix.precision and not np.isfinite(out[low - start : high - start]).all():
                raise NonFiniteError

    def shares(self) -> Array:
        """Each row's share of the kept values, in a sample of coordinates. Equal values share alike."""
        values = sample(self.matrix, 1024)
        ranked = np.sort(values, axis=0)[self.low : self.high]
        middle = ranked[(len(ranked) - 1) // 2] + ranked[len(ranked) // 2]
        first = (ranked[self.keep :] + ranked[: len(ranked) - self.keep] < middle).sum(axis=0)
        kept = np.take_along_axis(ranked, first + np.arange(self.keep)[:, None], axis=0)
        shares = ((values > kept[0]) & (values < kept[-1])).astype(FLOAT64)
        for edge in (kept[0], kept[-1]):
            tied = values == edge
            np.copyto(shares, (kept == edge).sum(axis=0) / tied.sum(axis=0), where=tied)
        return self.matrix.pull_back(shares.sum(axis=1))


class Weighed(Point):
    """In each coordinate, a weighted mean whose weights `weigh` derives from a tile of values."""

    def __init__(self, matrix: Matrix, weigh: Callable[[Array], Array]) -> None:
        self.matrix, self.weigh = matrix, weigh
        self.size, self.span = matrix.size, matrix.span

    def _shares(self, values: Array) -> Array:
        weights = self.weigh(values)
        shares: Array = weights / weights.sum(axis=0)
        return shares

    def write(self, start: int, stop: int, out: Array) -> None:
        for low, high, tile, _ in self.matrix.tiles(start, stop, None, FLOAT64):
            values = tile[:, : high - low]
            _store((self._shares(values) * values).sum(axis=0), out[low - start : high - start])

    def shares(self) -> Array:
        return self.matrix.pull_back(self._shares(sample(self.matrix, 1024)).sum(axis=1))


class Offset(Point):
    """Another point, or zero, plus `delta(start, stop)`."""

    def __init__(
        self,
        origin: Point | None,
        delta: Callable[[int, int], Array],
        like: Matrix | Point,
        shares: Callable[[], Array],
    ) -> None:
        self.origin, self.delta, self._shares = origin, delta, shares
        self.size, self.span = like.size, like.span

    def write(self, start: int, stop: int, out: Array) -> None:
        delta = self.delta(start, stop)
        _store(self.origin.read(start, stop) + delta if self.origin else delta, out)

    def shares(self) -> Array:
        return self._shares()
