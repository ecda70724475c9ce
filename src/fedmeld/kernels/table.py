"""A table of addresses, which lets kernels read n × d numbers where they lie."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from fedmeld import kernels

FLOAT32, FLOAT64, FLOAT16, BFLOAT16 = range(4)
KIND_BITS = 2
LANES = 16  # values that the streaming kernels handle at once
BLOCK = 2048  # coordinates whose float64 sums stay in the first-level cache
GRAM_MARGIN = 4


class _Kinds(dict[np.dtype[Any], int | None]):
    def __missing__(self, dtype: np.dtype[Any]) -> int | None:
        # By name, so that ml_dtypes, which is slow to import, is not needed to recognise bfloat16.
        names = {"float32": FLOAT32, "float64": FLOAT64, "float16": FLOAT16, "bfloat16": BFLOAT16}
        self[dtype] = names.get(dtype.name) if dtype.isnative else None
        return self[dtype]


KINDS = _Kinds()
"""The code of each dtype that kernels can read, and None for any other."""


class Table(NamedTuple):
    """Rows made of tensors laid end to end."""

    cells: NDArray[np.int64]
    """For each row and tensor, its address above `KIND_BITS` bits for its kind."""
    starts: NDArray[np.int64]
    """The coordinate at which each tensor starts, and that at which the last one stops."""
    owner: object
    """Whatever keeps the memory alive."""

    def at(self, start: int, stop: int) -> "Table":
        """The table of a tile that now holds these coordinates."""
        return Table(self.cells, np.array([start, stop], np.int64), self.owner)


def cells_of(arrays: Sequence[NDArray[Any]]) -> NDArray[np.int64]:
    """The cells of C-contiguous ndarrays whose dtypes are in `KINDS`."""
    cells = np.fromiter(map(id, arrays), np.int64, len(arrays))
    kernels.replace_ids_by_addresses(cells)
    cells <<= KIND_BITS
    cells |= np.fromiter([KINDS[array.dtype] for array in arrays], np.int64, len(arrays))
    return cells


def moved(cells: NDArray[np.int64], by_bytes: NDArray[np.int64]) -> NDArray[np.int64]:
    return cells + by_bytes * (1 << KIND_BITS)


def table_of(tile: NDArray[Any], rows: NDArray[np.int64]) -> Table:
    """A table of some rows of a tile."""
    cells = moved(cells_of([tile]), rows * tile.strides[0])
    return Table(cells.reshape(-1, 1), np.array([0, tile.shape[1]], np.int64), tile)


def new_tile(rows: int, columns: int, dtype: DTypeLike) -> NDArray[Any]:
    """Scratch whose rows start on cache lines and have room for one more vector.

    An odd number of vectors in a row keeps a column from piling up in a few cache sets.
    """
    width = LANES * ((columns + 2 * LANES - 1) // LANES | 1)
    memory = np.empty(rows * width + LANES, dtype)
    skip = -memory.ctypes.data % 64 // memory.itemsize
    return memory[skip : skip + rows * width].reshape(rows, width)
