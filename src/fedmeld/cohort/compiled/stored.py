"""The matrix whose rows are the clients' own tensors, read where they lie."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

from fedmeld.cohort.compiled.matrix import Matrix
from fedmeld.cohort.compiled.pages import Pages
from fedmeld.kernels.table import KINDS, Table, cells_of
from fedmeld.models.tensors import Array, DType, Tensor

_TILE_BYTES = 768 * 1024  # fits the second-level cache beside the tile being prefetched
_LARGEST_TILE_BYTES = 8 * 1024 * 1024
_JOB_VALUES = 2 * 1024 * 1024
_LONGEST_SPAN = 128 * 1024
_PLACEHOLDER = np.empty(0, np.float32)


def _power_of_two(at_most: int) -> int:
    return 1 << max(at_most.bit_length() - 1, 0)


@lru_cache(maxsize=64)
def _grid(rows: int, itemsize: int) -> tuple[int, int]:
    """The coordinates in a tile and in a job."""
    # Memory streams well only in pieces of 4 KB, so many clients get a tile beyond the cache.
    least = max(min(1024, _LARGEST_TILE_BYTES // (rows * itemsize)), 16)
    width = _power_of_two(max(_TILE_BYTES // (max(rows, 8) * itemsize), least))
    return width, max(_power_of_two(min(_JOB_VALUES // rows, _LONGEST_SPAN)), width)


class Stored(Matrix):
    """`models` are lists of tensors that begin at the coordinates in `starts`.

    A tensor that kernels cannot address (in a file, strided, on a device, of integers) comes a page at a time.
    """

    def __init__(self, models: Sequence[Sequence[Tensor]], starts: Array, precision: DType) -> None:
        self.models, self.starts, self.precision = models, starts, precision
        self.rows, self.size = len(models), int(starts[-1])
        self.clients = np.arange(self.rows)
        self.seen = np.zeros(self.rows, bool)
        """The clients whose rows a pass has read to the end, and so found finite."""

        arrays = [
            tensor if type(tensor) is np.ndarray and tensor.flags.c_contiguous and KINDS[tensor.dtype] is not None
            else _PLACEHOLDER
            for model in models
            for tensor in model
        ]  # fmt: skip
        self.cells = cells_of(arrays).reshape(self.rows, len(starts) - 1)
        self.width, self.span = _grid(max(self.rows, 1), precision.itemsize)
        self.pages = None
        if id(_PLACEHOLDER) in map(id, arrays):
            indirect = np.array([array is _PLACEHOLDER for array in arrays]).reshape(self.cells.shape)
            self.pages = Pages(models, starts, self.cells, indirect, self.span)

    def windows(self, start: int, stop: int) -> Iterator[tuple[int, int, Table]]:
        if self.pages is None:
            yield start, stop, Table(self.cells, self.starts, self.models)
        else:
            yield from self.pages.windows(self.clients, start, stop)
        if stop == self.size:
            self.seen[self.clients] = True

    def take(self, rows: Array) -> "Stored":
        subset = object.__new__(Stored)
        vars(subset).update(vars(self))
        subset.rows, subset.clients, subset.cells = len(rows), self.clients[rows], self.cells.take(rows, 0)
        return subset

    def unread(self) -> Array:
        return (~self.seen[self.clients]).nonzero()[0]

    def pull_back(self, coefficients: Array) -> Array:
        return np.bincount(self.clients, coefficients, len(self.models))
