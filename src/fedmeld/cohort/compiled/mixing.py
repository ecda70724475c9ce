"""What filters make of a matrix. They hold no values, and compute one tile at a time."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import numpy as np

from fedmeld.cohort.compiled.matrix import Matrix, as_origin, combine, shifted
from fedmeld.cohort.passes import Point, Span, overlaps, spans
from fedmeld.kernels.table import Table, new_tile, table_of
from fedmeld.models.tensors import FLOAT64, Array, DType


class _Derived(Matrix):
    def __init__(self, source: Matrix, rows: int) -> None:
        self.source, self.rows = source, rows
        self.size, self.precision, self.width, self.span = source.size, source.precision, source.width, source.span


class Blend(_Derived):
    def __init__(self, source: Matrix, sizes: Array, coefficients: Array, origin: Point | None) -> None:
        super().__init__(source, len(sizes))
        self.sizes, self.coefficients, self.origin = sizes, coefficients, origin
        self.bounds = np.cumsum([0, *sizes.tolist()])

    def windows(self, start: int, stop: int) -> Iterator[tuple[int, int, Table]]:
        origin, members = as_origin(self.origin, start, stop), np.arange(self.source.rows)
        tile = new_tile(self.rows, min(self.width, stop - start), FLOAT64)
        mixed = table_of(tile, np.arange(self.rows))
        for first, last, table in self.source.windows(start, stop):
            for low, high in spans(first, last, self.width):
                combine(table, low, high, shifted(origin, low - start), self.bounds, members, self.coefficients, tile)
                yield low, high, mixed.at(low, high)

    def take(self, rows: Array) -> Matrix:
        sizes = self.sizes[rows]
        members = np.repeat(self.bounds[rows] - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum())
        return Blend(self.source.take(members), sizes, self.coefficients[members], self.origin)

    def pull_back(self, coefficients: Array) -> Array:
        return self.source.pull_back(np.repeat(coefficients, self.sizes) * self.coefficients)

    def sum(self, coefficients: Array, origin: Point | None = None) -> Point:
        # Huge values may cancel inside a group, so a group is summed before it meets the others.
        if self.source.rows > self.rows or origin not in (None, self.origin):
            return super().sum(coefficients, origin)
        return self.source.sum(coefficients * self.coefficients, self.origin)


class Mixture(_Derived):
    """Rows that are copies are computed once, and the centre lies near the rows, so that float32 is enough."""

    def __init__(self, source: Matrix, weights: Array, copies: Array, centre: Point, dtype: DType) -> None:
        super().__init__(source, len(copies))
        self.weights, self.copies, self.centre, self.dtype = weights, copies, centre, dtype

    @cached_property
    def _narrow_weights(self) -> Array:
        return self.weights.astype(self.dtype, copy=False)

    def windows(self, start: int, stop: int) -> Iterator[tuple[int, int, Table]]:
        origin = as_origin(self.centre, start, stop).astype(self.dtype)
        outputs: dict[DType, tuple[Array, Table]] = {}
        for low, high, tile, _ in self.source.tiles_less(origin, start, stop, self.dtype):
            if tile.dtype not in outputs:
                out = new_tile(len(self.weights), min(self.width, stop - start), tile.dtype)
                outputs[tile.dtype] = out, table_of(out, self.copies)
            out, mixed = outputs[tile.dtype]
            np.matmul(self._narrow_weights, tile[:, : high - low], out=out[:, : high - low])
            out[:, : high - low] += origin[low - start : high - start]
            yield low, high, mixed.at(low, high)

    def take(self, rows: Array) -> Matrix:
        used, copies = np.unique(self.copies[rows], return_inverse=True)
        return Mixture(self.source, self.weights[used], copies, self.centre, self.dtype)

    def _on_source(self, coefficients: Array) -> Array:
        pulled: Array = np.bincount(self.copies, coefficients, len(self.weights)) @ self.weights
        return pulled

    def pull_back(self, coefficients: Array) -> Array:
        return self.source.pull_back(self._on_source(coefficients))

    def sum(self, coefficients: Array, origin: Point | None = None) -> Point:
        return self.source.sum(self._on_source(coefficients), origin)


class Transformed(_Derived):
    """The function sees every row of the source, whichever are `chosen`."""

    def __init__(self, source: Matrix, function: Callable[[Array], Array], origin: Point | None, chosen: Array) -> None:
        super().__init__(source, len(chosen))
        self.function, self.origin, self.chosen = function, origin, chosen

    def windows(self, start: int, stop: int) -> Iterator[tuple[int, int, Table]]:
        out = new_tile(self.source.rows, min(self.width, stop - start), FLOAT64)
        table, origin = table_of(out, self.chosen), self.origin.read(start, stop) if self.origin else None
        for columns, tile in self.source.deltas(self.origin, start, stop):
            values = out[:, : tile.shape[1]]
            values[:] = self.function(tile)
            if origin is not None:
                values += origin[columns.start - start : columns.stop - start]
            yield columns.start, columns.stop, table.at(columns.start, columns.stop)

    def take(self, rows: Array) -> Matrix:
        return Transformed(self.source, self.function, self.origin, self.chosen[rows])

    def pull_back(self, coefficients: Array) -> Array:
        return self.source.pull_back(np.bincount(self.chosen, coefficients, self.source.rows))


class Columns(_Derived):
    def __init__(self, source: Matrix, ranges: Sequence[Span]) -> None:
        super().__init__(source, source.rows)
        self.ranges, self.size = ranges, sum(stop - start for start, stop in ranges)

    def windows(self, start: int, stop: int) -> Iterator[tuple[int, int, Table]]:
        for first, last, shift in overlaps(self.ranges, start, stop):
            for low, high, table in self.source.windows(first + shift, last + shift):
                yield low - shift, high - shift, table._replace(starts=table.starts - shift)

    def take(self, rows: Array) -> Matrix:
        return Columns(self.source.take(rows), self.ranges)

    def pull_back(self, coefficients: Array) -> Array:
        return self.source.pull_back(coefficients)
