"""Points that come from sorting each coordinate."""

from abc import abstractmethod

import numpy as np

from fedmeld import kernels
from fedmeld.cohort.compiled.matrix import Matrix
from fedmeld.cohort.passes import NonFiniteError, Point
from fedmeld.cohort.points import sample
from fedmeld.kernels.networks import GROUP, group_merges
from fedmeld.kernels.table import LANES, new_tile
from fedmeld.models.tensors import FLOAT64, Array

_NO_SHARES = np.empty((0, 0))


class _Sorted(Point):
    """A point whose kernel sorts the columns of each tile."""

    def __init__(self, matrix: Matrix, merges: Array) -> None:
        self.matrix, self.merges, self.size, self.span = matrix, merges, matrix.size, matrix.span
        self.padded_rows = -(-matrix.rows // GROUP) * GROUP

    @abstractmethod
    def _reduce(self, tile: Array, upcoming: Array, ranks: Array, out: Array) -> None: ...

    def _scratch(self) -> Array:
        ranks: Array = new_tile(1, self.padded_rows * LANES, FLOAT64)[0]
        return ranks

    def write(self, start: int, stop: int, out: Array) -> None:
        ranks = self._scratch()
        for low, high, tile, upcoming in self.matrix.tiles(start, stop, None, self.matrix.precision, self.padded_rows):
            self._reduce(tile, upcoming, ranks.view(tile.dtype), out[low - start : high - start])
            if tile.dtype != self.matrix.precision and not np.isfinite(out[low - start : high - start]).all():
                raise NonFiniteError


class Ranked(_Sorted):
    def __init__(self, matrix: Matrix, low: int, high: int, keep: int) -> None:
        super().__init__(matrix, group_merges(matrix.rows, low, high, keep < high - low))
        self.low, self.high, self.keep = low, high, keep

    def _reduce(self, tile: Array, upcoming: Array, ranks: Array, out: Array) -> None:
        kernels.mean_near_median(tile, upcoming, self.merges, ranks, self.low, self.high, self.keep, out)

    def shares(self) -> Array:
        """Each row's share of the kept values, in a sample of coordinates. Equal values share alike."""
        values = sample(Matrix.deltas, self.matrix, 1024)
        ranked = np.sort(values, axis=0)[self.low : self.high]
        middle = ranked[(len(ranked) - 1) // 2] + ranked[len(ranked) // 2]
        first = (ranked[self.keep :] + ranked[: len(ranked) - self.keep] < middle).sum(axis=0)
        kept = np.take_along_axis(ranked, first + np.arange(self.keep)[:, None], axis=0)
        shares = ((values > kept[0]) & (values < kept[-1])).astype(FLOAT64)
        for edge in (kept[0], kept[-1]):
            tied = values == edge
            np.copyto(shares, (kept == edge).sum(axis=0) / tied.sum(axis=0), where=tied)
        return self.matrix.pull_back(shares.sum(axis=1))


class Window(_Sorted):
    def __init__(self, matrix: Matrix, masses: Array, low: float, high: float, weights: Array) -> None:
        super().__init__(matrix, group_merges(matrix.rows, 0, matrix.rows, True))
        self.window = masses, float(low), float(high), weights

    def _reduce(self, tile: Array, upcoming: Array, ranks: Array, out: Array, kept: Array = _NO_SHARES) -> None:
        kernels.mean_in_window(tile, upcoming, self.merges, ranks, *self.window, kept, out)
        if not np.isfinite(out).all():
            raise NonFiniteError

    def shares(self) -> Array:
        values = sample(Matrix.deltas, self.matrix, 1024)
        rows, columns = values.shape
        tile, kept = new_tile(self.padded_rows, columns, FLOAT64), new_tile(rows, columns, FLOAT64)
        tile[:rows, :columns] = values
        self._reduce(tile, np.zeros(rows, np.int64), self._scratch(), np.empty(columns), kept)
        return self.matrix.pull_back(kept[:, :columns] @ (1 / kept[:, :columns].sum(axis=0)))
