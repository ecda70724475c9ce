"""The passes that reduce a matrix to something small: norms and the Gram matrix."""

import numpy as np

from fedmeld import kernels
from fedmeld.cohort.compiled.matrix import Matrix, as_origin, shifted
from fedmeld.cohort.passes import Point, Span, spans
from fedmeld.kernels import threads
from fedmeld.kernels.table import GRAM_MARGIN
from fedmeld.models.tensors import Array, DType

_MOST_ROWS_FOR_PARTIAL_SUMS = 512
_BAND = 64


def squared_norms(matrix: Matrix, centre: Point | None) -> Array:
    def measure(span: Span) -> Array:
        squares, origin = np.zeros(matrix.rows), as_origin(centre, *span)
        for low, high, table in matrix.windows(*span):
            kernels.add_squares(table.cells, table.starts, low, high, shifted(origin, low - span[0]), squares)
        return squares

    total = np.zeros(matrix.rows)
    threads.run(measure, spans(0, matrix.size, matrix.span), total.__iadd__)
    return total


def gram(matrix: Matrix, centre: Point | None, dtype: DType) -> Array:
    rows = matrix.rows
    shape = (rows + GRAM_MARGIN,) * 2
    total = np.zeros(shape)

    def partial_sum(span: Span) -> Array:
        products = np.zeros(shape)
        for low, high, tile, upcoming in matrix.tiles(*span, centre, dtype):
            kernels.add_lower_gram(tile, high - low, 0, rows, upcoming, products)
        return products

    def add_by_bands(tile: Array, count: int, upcoming: Array) -> None:
        bands = spans(0, rows, _BAND)[::-1]  # the longest first
        threads.run(lambda band: kernels.add_lower_gram(tile, count, *band, upcoming[:1], total), bands)

    if rows <= _MOST_ROWS_FOR_PARTIAL_SUMS:
        threads.run(partial_sum, spans(0, matrix.size, matrix.span), total.__iadd__)
    else:  # one n × n matrix is all that memory should hold, so threads share it
        for span in spans(0, matrix.size, 16 * matrix.span):
            for low, high, tile, upcoming in matrix.tiles(*span, centre, dtype):
                add_by_bands(tile, high - low, upcoming)
    kernels.mirror_lower(total, rows)
    return total[:rows, :rows]
