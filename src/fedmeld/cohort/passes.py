"""The passes that reduce a matrix to something small: norms, the Gram matrix, a sample."""

import numpy as np

from fedmeld import kernels
from fedmeld.cohort.matrix import Matrix, Point, Span, as_origin, shifted, spans
from fedmeld.kernels import threads
from fedmeld.kernels.table import GRAM_MARGIN
from fedmeld.models.tensors import FLOAT64, Array, DType

_MOST_ROWS_FOR_PARTIAL_SUMS = 512
_BAND = 64
_SAMPLE_RUN = 32
_MOST_SAMPLE_VALUES = 256 * 1024


def squared_norms(matrix: Matrix, centre: Point | None) -> Array:
    """`‖row - centre‖²` in float64, and not finite for a row that is not."""

    def measure(span: Span) -> Array:
        squares, origin = np.zeros(matrix.rows), as_origin(centre, *span)
        for low, high, table in matrix.windows(*span):
            kernels.add_squares(table.cells, table.starts, low, high, shifted(origin, low - span[0]), squares)
        return squares

    total = np.zeros(matrix.rows)
    threads.run(measure, spans(0, matrix.size, matrix.span), total.__iadd__)
    return total


def dot_products(matrix: Matrix, centre: Point | None, vector: Array) -> Array:
    """`(row - centre) · vector` in float64."""

    def measure(span: Span) -> Array:
        products = np.zeros(matrix.rows)
        for low, high, tile, _ in matrix.tiles(*span, centre, FLOAT64):
            products += tile[:, : high - low] @ vector[low:high]
        return products

    total = np.zeros(matrix.rows)
    threads.run(measure, spans(0, matrix.size, matrix.span), total.__iadd__)
    return total


def gram(matrix: Matrix, centre: Point | None, dtype: DType) -> Array:
    """`(row i - centre) · (row j - centre)`. Short runs are summed in `dtype`, and those in float64."""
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


def sample(matrix: Matrix, columns: int) -> Array:
    """A fixed sample of about that many coordinates, in runs spread evenly over the model."""
    runs = max(min(columns, _MOST_SAMPLE_VALUES // matrix.rows) // _SAMPLE_RUN, 2)
    if matrix.size <= runs * _SAMPLE_RUN:
        ranges = [(0, matrix.size)] if matrix.size else []
    else:  # none reaches the last coordinate, which would mark the rows as wholly seen
        starts = [(matrix.size - _SAMPLE_RUN) * (2 * run + 1) // (2 * runs) for run in range(runs)]
        ranges = [(start, start + _SAMPLE_RUN) for start in starts]
    pieces = [
        tile[:, : high - low].copy() for span in ranges for low, high, tile, _ in matrix.tiles(*span, None, FLOAT64)
    ]
    return np.hstack(pieces) if pieces else np.zeros((matrix.rows, 1))
