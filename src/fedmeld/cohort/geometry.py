"""Distances between rows, from a Gram matrix whose centre no attacker can choose.

A distance is `G[i, i] + G[j, j] - 2 G[i, j]`, which cancels badly unless the centre lies among the
honest rows. So we guess a centre, and accept the result only if it proves to be near the medoid.
"""

from collections.abc import Callable

import numpy as np

from fedmeld import kernels
from fedmeld.cohort.passes import NonFiniteError, Passes, Point, Rows, spans
from fedmeld.cohort.points import sample
from fedmeld.errors import RoundError
from fedmeld.kernels import threads
from fedmeld.models.tensors import FLOAT32, FLOAT64, Array, DType

MOST_ROWS = 16_384
"""The Gram matrix of this many rows takes 2 GiB."""

LARGEST_SQUARED_NORM = 1e300
"""Below this, sums of squared distances fit float64."""

_BAND_VALUES = 64 * 1024
_SMALL = 256 * 1024  # up to this many values, float64 costs less than choosing a centre for float32
_OFF_CENTRE = {FLOAT32: 100.0, FLOAT64: 1e4}  # how far, in medoid spreads squared, the centre may be


class Geometry:
    def __init__(self, gram: Array) -> None:
        self.gram = gram
        self.squares = gram.diagonal().copy()
        self._sorted: Array | None = None

    def squared_distances(self, rows: slice = slice(None)) -> Array:
        distances: Array = self.squares[rows, None] + self.squares
        distances -= 2 * self.gram[rows]
        return np.maximum(distances, 0, out=distances)

    def by_row(self, summarise: Callable[[Array], Array]) -> Array:
        """One number from each row's sorted squared distances, its own zero first.

        Many rows are taken a band at a time, so that no second n × n matrix is needed.
        """
        if self.gram.size <= _BAND_VALUES:
            if self._sorted is None:
                self._sorted = self._sorted_band(slice(None))
            return summarise(self._sorted)
        return self._by_band(lambda band: summarise(self._sorted_band(band)), np.empty(len(self.gram)))

    def _by_band(self, compute: Callable[[slice], Array], out: Array) -> Array:
        rows = len(self.gram)
        bands = [slice(*band) for band in spans(0, rows, max(_BAND_VALUES // rows, 1))]
        threads.run(lambda band: np.copyto(out[band], compute(band)), bands)
        return out

    def nearest(self, count: int) -> Array:
        """An n × n mask of the `count` rows nearest each: itself first, and ties to the first."""

        def mark(band: slice) -> Array:
            distances = self.squared_distances(band)
            np.fill_diagonal(distances[:, band], -1)
            edge = np.partition(distances, count - 1)[:, count - 1, None]
            marks: Array = distances <= edge
            if np.count_nonzero(marks) > count * len(marks):
                tied, surplus = distances == edge, marks.sum(axis=1, keepdims=True) - count
                marks &= ~tied | (tied[:, ::-1].cumsum(axis=1)[:, ::-1] > surplus)
            return marks

        return self._by_band(mark, np.empty(self.gram.shape, bool))

    def _sorted_band(self, band: slice) -> Array:
        distances = self.squared_distances(band)
        distances.sort()
        return distances

    def medoid(self, shares: Array | None = None) -> tuple[int, float]:
        """The row with a majority of the rows, or of their shares, nearest to it, and the square of how near."""
        if shares is None:
            spreads = self.by_row(lambda distances: distances[:, len(self.gram) // 2])
        else:
            spreads = self._by_band(lambda band: self._reach(band, shares), np.empty(len(shares)))
        index = int(spreads.argmin())
        return index, float(spreads[index])

    def _reach(self, band: slice, shares: Array) -> Array:
        distances = self.squared_distances(band)
        order = distances.argsort()
        rows, majority = np.arange(len(order)), (shares[order].cumsum(axis=1) > 0.5).argmax(axis=1)
        reach: Array = distances[rows, order[rows, majority]]
        return reach

    def about(self, row: int) -> Array:
        """The Gram matrix centred on one of the rows."""
        centred: Array = self.gram - self.gram[row]
        centred -= centred[:, row, None].copy()
        return centred

    def mixed(self, mixing: Array, copies: Array) -> "Geometry":
        """That of the rows' weighted means. They share the centre, so no pass is needed."""
        gram = mixing @ self.gram @ mixing.T
        kernels.mirror_lower(gram, len(gram))
        return Geometry(gram[np.ix_(copies, copies)])


def distances_from(gram: Array, mix: Array) -> Array:
    """How far each row lies from `Σ mix · row`."""
    products = gram @ mix
    distances: Array = np.sqrt(np.maximum(gram.diagonal() - 2 * products + mix @ products, 0))
    return distances


def working_dtype(matrix: Rows) -> DType:
    return matrix.precision if matrix.rows * matrix.size > _SMALL else FLOAT64


def measure[R: Rows](passes: Passes[R], matrix: R, dtype: DType) -> Geometry:
    """The geometry of the rows, in one pass unless the guessed centre was an outlier."""
    _check_rows(matrix.rows)
    centre = 0
    if matrix.rows * matrix.size > _SMALL:
        centre, dtype = _guess(passes, matrix, dtype)
    # Each repeat brings the centre at least ten million times nearer.
    for _ in range(32):
        geometry = Geometry(gram_about(passes, matrix, matrix.row(centre), dtype))
        medoid, spread = geometry.medoid()
        if medoid == centre or _majority(geometry.squares) <= _OFF_CENTRE[dtype] * spread:
            break
        centre, dtype = medoid, FLOAT64
    return geometry


def gram_about[R: Rows](passes: Passes[R], matrix: R, centre: Point | None, dtype: DType) -> Array:
    """The Gram matrix about that centre, redone in float64 if it overflows or underflows float32."""
    _check_rows(matrix.rows)
    gram = passes.gram(matrix, centre, dtype)
    if dtype == FLOAT32 and not _fits_float32(gram.diagonal(), matrix.size):
        gram = passes.gram(matrix, centre, FLOAT64)
    if not gram.diagonal().max() <= 5 * LARGEST_SQUARED_NORM:
        raise NonFiniteError
    return gram


def _guess[R: Rows](passes: Passes[R], matrix: R, dtype: DType) -> tuple[int, DType]:
    """The row nearest the median of a sample of coordinates, and float64 if the sample needs it."""
    values = sample(passes.tiles, matrix, 256)
    values -= np.partition(values, len(values) // 2, axis=0)[len(values) // 2]
    squares = np.einsum("ij,ij->i", values, values)
    usable = not squares.any() or _fits_float32(squares, values.shape[1])
    return int(squares.argmin()), dtype if usable else FLOAT64


def _fits_float32(squares: Array, size: int) -> bool:
    return bool(squares.max() < 1e38 and _majority(squares) > 1e-30 * size)


def _majority(values: Array) -> float:
    """The least value that more than half do not exceed."""
    return float(sorted(values.tolist())[len(values) // 2])


def _check_rows(rows: int) -> None:
    if rows > MOST_ROWS:
        raise RoundError(
            f"Distances between {rows:,} updates need an n × n matrix, and the limit is {MOST_ROWS:,}. "
            f"Put bucketing(size={-(-rows // MOST_ROWS)}) first, or use median or trimmed_mean."
        )
