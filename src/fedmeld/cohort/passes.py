"""The interface between a cohort and whatever reads the n × d numbers. `compiled/` implements it with numba."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from fedmeld.models.tensors import Array, DType, Tensor

type Span = tuple[int, int]

_ONE = np.ones(1)


class NonFiniteError(Exception):
    """A pass met NaN or infinity. Only then is it worth looking for the culprit."""


def spans(start: int, stop: int, length: int) -> list[Span]:
    if 0 < stop - start <= length:
        return [(start, stop)]
    return [(low, min(low + length, stop)) for low in range(start, stop, length)]


class Point(ABC):
    """A model's worth of values, computed a span at a time when they are needed."""

    size: int
    span: int
    """Coordinates in one job. Passes cut at multiples of it, so that all see the same tiles."""

    @abstractmethod
    def write(self, start: int, stop: int, out: Array) -> None:
        """Fill a contiguous float32 or float64 array with coordinates `start` to `stop`."""

    @abstractmethod
    def shares(self) -> Array:
        """How much of each client's update the point holds."""

    def read(self, start: int, stop: int) -> Array:
        values = np.empty(stop - start)
        self.write(start, stop, values)
        return values


class Rows(ABC):
    """An n × d matrix whose rows are models: the clients' own, or mixtures of them. It is never held whole."""

    rows: int
    size: int
    precision: DType
    """That of the clients' tensors: float32 or float64."""
    span: int
    """Coordinates in one job. It does not depend on the number of threads."""

    @abstractmethod
    def take(self, rows: Array) -> "Rows":
        """The matrix of these rows."""

    @abstractmethod
    def sum(self, coefficients: Array, origin: Point | None = None) -> Point:
        """`origin + Σ coefficient · (row - origin)`. Rows of zero weight must not be read: they may be huge."""

    @abstractmethod
    def pull_back(self, coefficients: Array) -> Array:
        """What coefficients on these rows come to on the clients' own updates."""

    def row(self, index: int) -> Point:
        return self.take(np.array([index])).sum(_ONE)

    def unread(self) -> Array:
        """The rows that no pass has yet found finite."""
        return np.arange(self.rows)


class Passes[R: Rows](ABC):
    """A back end. A `centre` or `origin` of None is zero. Unless it says otherwise, a pass raises `NonFiniteError`."""

    @abstractmethod
    def rows(self, models: Sequence[Sequence[Tensor]], starts: Array, precision: DType) -> R:
        """The matrix of these models, whose tensors begin at the coordinates in `starts`. Nothing is copied."""

    # Measuring

    @abstractmethod
    def squared_norms(self, rows: R, centre: Point | None, /) -> Array:
        """`‖row - centre‖²` in float64. It never raises, and is not finite for a row that is not."""

    @abstractmethod
    def gram(self, rows: R, centre: Point | None, dtype: DType, /) -> Array:
        """`(row i - centre) · (row j - centre)`. Short runs may be summed in `dtype`, and those in float64."""

    @abstractmethod
    def tiles(self, rows: R, centre: Point | None, start: int, stop: int, /) -> Iterator[tuple[slice, Array]]:
        """`rows - centre` in float64, a few coordinates at a time. The next tile may overwrite the last."""

    # Points

    @abstractmethod
    def ranked(self, rows: R, low: int, high: int, keep: int, /) -> Point:
        """In each coordinate, of the values ranked `low` to `high`, the mean of the `keep` nearest the median."""

    @abstractmethod
    def window(self, rows: R, masses: Array, low: float, high: float, weights: Array, /) -> Point:
        """In each coordinate, with the masses end to end by value, the weighted mean of those in `low` to `high`."""

    # Other rows, which are computed only when a pass reads them

    @abstractmethod
    def blend(self, rows: R, sizes: Array, coefficients: Array, origin: Point | None, /) -> R:
        """Row g is `origin + Σ coefficient · (row - origin)` over the next `sizes[g]` rows."""

    @abstractmethod
    def mixture(self, rows: R, weights: Array, copies: Array, centre: Point, dtype: DType, /) -> R:
        """Row i is the weighted mean `weights[copies[i]] @ rows`, which may be taken in `dtype` about the centre."""

    @abstractmethod
    def mapped(self, rows: R, function: Callable[[Array], Array], origin: Point | None, /) -> R:
        """`origin + function(tile)`, for each tile of `rows - origin`."""

    @abstractmethod
    def columns(self, rows: R, ranges: Sequence[Span], /) -> R:
        """Only these ranges of coordinates, end to end."""


def overlaps(ranges: Sequence[Span], start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """With the ranges laid end to end, each piece of `start` to `stop`, and how far it is from where it came."""
    reached = 0
    for first, last in ranges:
        low, high = max(start, reached), min(stop, reached + last - first)
        if low < high:
            yield low, high, first - reached
        reached += last - first
