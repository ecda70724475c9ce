"""Matrices as the kernels see them, and weighted sums of their rows."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fedmeld import kernels
from fedmeld.cohort.passes import NonFiniteError, Point, Rows, spans
from fedmeld.kernels.table import BLOCK, LANES, Table, new_tile
from fedmeld.models.tensors import FLOAT32, FLOAT64, Array, DType

_ZERO: dict[DType, Array] = {dtype: new_tile(1, 0, dtype)[0] for dtype in (FLOAT32, FLOAT64)}
_ZERO[FLOAT32][:] = _ZERO[FLOAT64][:] = 0
_ONE = np.ones(1)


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


class Matrix(Rows):
    """Rows that kernels read through tables of addresses."""

    width: int
    """Coordinates in one tile. `span` is a multiple of it."""

    @abstractmethod
    def windows(self, start: int, stop: int) -> Iterator[tuple[int, int, Table]]:
        """Consecutive ranges, each with a table that is valid until the next is drawn."""

    @abstractmethod
    def take(self, rows: Array) -> "Matrix": ...

    def sum(self, coefficients: Array, origin: Point | None = None) -> Point:
        used = coefficients.nonzero()[0]
        if len(used) == self.rows:
            return Sum(self, coefficients, origin)
        return Sum(self.take(used), coefficients[used], origin)

    def row(self, index: int) -> Point:
        return Sum(self.take(np.array([index])), _ONE, None)

    def tiles(self, start: int, stop: int, centre: Point | None, dtype: DType, padded_rows: int = 0) -> Iterator[Tile]:
        """The rows less the centre. A tile that overflows float32 comes in float64."""
        return self.tiles_less(as_origin(centre, start, stop, dtype), start, stop, dtype, padded_rows)

    def deltas(self, centre: Point | None, start: int, stop: int) -> Iterator[tuple[slice, Array]]:
        """As `Passes.tiles`."""
        for low, high, tile, _ in self.tiles(start, stop, centre, FLOAT64):
            yield slice(low, high), tile[:, : high - low]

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
