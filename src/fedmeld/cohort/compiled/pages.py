"""Bringing tensors that kernels cannot address into memory, a page of coordinates at a time."""

import threading
import weakref
from collections.abc import Iterator, Sequence

import numpy as np

from fedmeld.cohort.passes import spans
from fedmeld.errors import InvalidValueError
from fedmeld.kernels.table import KINDS, Table, cells_of, moved
from fedmeld.kernels.threads import thread_count
from fedmeld.models.budget import MB, budget, size_text
from fedmeld.models.tensors import FLOAT64, Array, Mapped, Tensor, read_range

_MOST_BYTES_A_ROW = 8 * 1024 * 1024
_LEAST_ROWS = 8  # so that the base model's own pages take little of the budget
_SCRATCH_A_THREAD = 8 * MB
_SAMPLED = 64  # a request this short reads only itself


class _Page:
    """Coordinates `start` to `stop`. A client's values are fetched when a job first asks for them."""

    def __init__(self, pages: "Pages", start: int, stop: int) -> None:
        self.models, self.start, self.stop = pages.models, start, stop
        self.first = int(np.searchsorted(pages.starts, start, "right")) - 1
        last = int(np.searchsorted(pages.starts, stop))
        self.starts = pages.starts[self.first : last + 1]
        self.cells = pages.cells[:, self.first : last].copy()
        self.absent = pages.indirect[:, self.first : last].copy()
        self.arrays: list[Array] = []
        self.complete = False
        self.turn = threading.Lock()

    def table(self, clients: Array) -> Table:
        with self.turn:
            if not self.complete and self.absent[clients].any():
                self._fetch(np.unique(clients))
        return Table(self.cells.take(clients, 0), self.starts, self)

    def _fetch(self, clients: Array) -> None:
        rows, columns = np.nonzero(self.absent[clients])
        rows, begins = clients[rows], self.starts[columns]
        lows, highs = np.maximum(self.start - begins, 0), np.minimum(self.starts[columns + 1], self.stop) - begins
        tensors = [self.models[row][t] for row, t in zip(rows.tolist(), (columns + self.first).tolist(), strict=True)]
        ranges = list(zip(tensors, lows.tolist(), highs.tolist(), strict=True))
        mapped = [(t, low, high) for t, low, high in ranges if isinstance(t, Mapped)]
        from_files = iter(mapped[0][0].read_ranges(mapped) if mapped else ())
        pieces = (next(from_files) if isinstance(piece[0], Mapped) else read_range(*piece) for piece in ranges)
        arrays = [np.ascontiguousarray(values, FLOAT64 if KINDS[values.dtype] is None else None) for values in pieces]
        # A cell points to where its tensor starts, which for a piece lies before the piece.
        self.cells[rows, columns] = moved(cells_of(arrays), -lows * [array.itemsize for array in arrays])
        self.arrays += arrays
        self.absent[clients] = False
        self.complete = not self.absent.any()


class Pages:
    """The windows of a matrix some of whose cells are `indirect`.

    A page is one job for tensors that must be copied. For files it is as many jobs as the memory
    budget allows, since large maps cost the least. No result depends on its length.
    """

    def __init__(
        self, models: Sequence[Sequence[Tensor]], starts: Array, cells: Array, indirect: Array, span: int
    ) -> None:
        self.models, self.starts, self.cells, self.indirect = models, starts, cells, indirect
        self.size = int(starts[-1])
        self.length = span * _jobs_a_page(models, self.size, span)
        self._live: weakref.WeakValueDictionary[int, _Page] = weakref.WeakValueDictionary()
        self._held: dict[int, _Page] = {}
        """Each thread's last page. A page leaves memory when the last thread moves on."""
        self._turn = threading.Lock()

    def windows(self, clients: Array, start: int, stop: int) -> Iterator[tuple[int, int, Table]]:
        if 0 < stop - start <= _SAMPLED and start % self.length:
            yield start, stop, _Page(self, start, stop).table(clients)
            return
        for first, last in spans(start - start % self.length, stop, self.length):
            page = self._page(first)
            table = page.table(clients)
            self._held[threading.get_ident()] = page  # only now, since unmapping the last one would hold up new maps
            yield max(first, start), last, table
        if stop == self.size:
            self._held.clear()

    def _page(self, start: int) -> _Page:
        with self._turn:
            page = self._live.get(start)
            if page is None:
                page = self._live[start] = _Page(self, start, min(start + self.length, self.size))
            return page


def _jobs_a_page(models: Sequence[Sequence[Tensor]], size: int, span: int) -> int:
    dtypes = [{tensor.dtype for tensor in model if isinstance(tensor, Mapped)} for model in models]
    # What kernels cannot read is also held as float64.
    widths = [max(d.itemsize + 8 * (KINDS[d] is None) for d in found) for found in dtypes if found]
    if not widths or not size:
        return 1
    threads = min(thread_count(), -(-size // span))
    pages, column = 2 * threads, max(sum(widths), _LEAST_ROWS * max(widths))  # two a thread, as it moves on
    needed = pages * sum(widths) * min(span, size) + threads * min(_SCRATCH_A_THREAD, 32 * len(models) * size)
    if needed > budget.get():
        raise InvalidValueError(
            f"Merging {len(models):,} models on {threads} threads needs {size_text(needed)} of memory, and the "
            f"budget is {size_text(budget.get())}. Raise it, or lower FEDMELD_THREADS."
        )
    return max(min(budget.get() // 2 // pages // column, _MOST_BYTES_A_ROW // min(widths)) // span, 1)
