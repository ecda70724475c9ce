"""The n × d matrix of a round's models, and points computed from it. Neither is ever held whole."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fedmeld import kernels
from fedmeld.kernels.table import BLOCK, LANES, Table, new_tile
from fedmeld.models.tensors import FLOAT32, FLOAT64, Array, DType

Span = tuple[int, int]

_ZERO: dict[DType, Array] = {dtype: new_tile(1, 0, dtype)[0] for dtype in (FLOAT32, FLOAT64)}
_ZERO[FLOAT32][:] = _ZERO[FLOAT64][:] = 0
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
        return as_origin(self, start, stop)[: stop - start]


def as_origin(point: Point | None, start: int, stop: int, dtype: DType = FLOAT64) -> Array:
    """A range of a point, or of zero in that dtype, in the padded form that kernels subtract."""
    if point is None:
        return _ZERO[dtype]
    values = np.empty(stop - start + LANES)
    values[-LANES:] = 0
    point.write(start, stop, values[:-LANES])
    return values


def shifted(origin: Array, by: int) -> Array:
    return origin[by:] if len(origin) > LANES else origin


class Tile(NamedTuple):
    start: int
    stop: int
    values: Array
    """Padded scratch, which the next tile overwrites."""
    upcoming: Array
    """Where each row goes on in memory."""


class Matrix(ABC):
    """Rows that are models: the clients' own, or mixtures of them."""

    rows: int
    size: int
    precision: DType
    """That of the clients' tensors: float32 or float64."""
    width: int
    """Coordinates in one tile."""
    span: int
    """Coordinates in one job, a multiple of `width`. Neither depends on the number of threads."""

    @abstractmethod
    def windows(self, start: int, stop: int) -> Iterator[tuple[int, int, Table]]:
        """Consecutive ranges, each with a table that is valid until the next is drawn."""

    @abstractmethod
    def take(self, rows: Array) -> "Matrix":
        """The matrix of these rows."""

    @abstractmethod
    def pull_back(self, coefficients: Array) -> Array:
        """What coefficients on these rows come to on the clients' own updates."""

    def sum(self, coefficients: Array, origin: Point | None = None) -> Point:
        """`origin + Σ coefficient · (row - origin)`."""
        # Rows of zero weight are skipped: they may be huge, and need not be read.
        used = coefficients.nonzero()[0]
        if len(used) == self.rows:
            return Sum(self, coefficients, origin)
        return Sum(self.take(used), coefficients[used], origin)

    def row(self, index: int) -> Point:
        return Sum(self.take(np.array([index])), _ONE, None)

    def tiles(self, start: int, stop: int, centre: Point | None, dtype: DType, padded_rows: int = 0) -> Iterator[Tile]:
        """The rows less the centre. A tile that overflows float32 comes in float64."""
        return self.tiles_less(as_origin(centre, start, stop, dtype), start, stop, dtype, padded_rows)

    def tiles_less(self, origin: Array, start: int, stop: int, dtype: DType, padded_rows: int = 0) -> Iterator[Tile]:
        shape = max(self.rows, padded_rows), min(self.width, stop - start)
        scratch, upcoming = new_tile(*shape, dtype), np.empty(self.rows, np.int64)
        for first, last, (cells, starts, _owner) in self.windows(start, stop):
            for low, high in spans(first, last, self.width):
                tile, shift = scratch, shifted(origin, low - start)
                while not kernels.gather(cells, starts, low, high, shift, tile, upcoming):
                    if tile.dtype == FLOAT64:
                        raise NonFiniteError
                    tile, shift = new_tile(*shape, FLOAT64), shift.astype(FLOAT64)
                yield Tile(low, high, tile, upcoming)


def combine(
    table: Table, start: int, stop: int, origin: Array, bounds: Array, rows: Array, coefficients: Array, out: Array
) -> None:
    """Run the kernel of that name, which sums groups of rows."""
    sums = np.empty(min(BLOCK, stop - start) + 3 * LANES)
    if not kernels.combine(table.cells, table.starts, start, stop, origin, bounds, rows, coefficients, sums, out):
        raise NonFiniteError


class Sum(Point):
    def __init__(self, matrix: Matrix, coefficients: Array, origin: Point | None) -> None:
        self.matrix, self.coefficients, self.origin = matrix, coefficients, origin
        self.size, self.span = matrix.size, matrix.span
        self.group = np.array([0, matrix.rows]), np.arange(matrix.rows), self.coefficients

    def write(self, start: int, stop: int, out: Array) -> None:
        origin = as_origin(self.origin, start, stop)
        for low, high, table in self.matrix.windows(start, stop):
            combine(table, low, high, shifted(origin, low - start), *self.group, out[None, low - start : high - start])

    def shares(self) -> Array:
        return self.matrix.pull_back(self.coefficients)
