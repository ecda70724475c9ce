"""Bringing tensors that kernels cannot address into memory, a page of coordinates at a time."""

import math
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import cast

import numpy as np

from fedmeld.cohort.passes import spans
from fedmeld.errors import InvalidValueError
from fedmeld.kernels.table import KINDS, Table, cells_of, moved
from fedmeld.kernels.threads import thread_count
from fedmeld.models.budget import MB, budget, size_text
from fedmeld.models.tensors import FLOAT64, Array, Bytes, OnDisk, Tensor, read_range

_CACHED_BYTES = 8 * 1024 * 1024  # a page of this size is still in the cache when it is used
_WORTH_A_READ = 256 * 1024
_LEAST_ROWS = 8  # so that the base model's own pages take little of the budget
_SCRATCH_A_THREAD = 8 * MB
_SAMPLED = 64  # a request this short reads only itself


class _Places:
    """Where on disk each tensor lies, for those that kernels can use just as they are read."""

    def __init__(self, models: Sequence[Sequence[Tensor]], shape: tuple[int, ...]) -> None:
        numbers: dict[Bytes, int] = {}
        fields = (
            (numbers.setdefault(t.source, len(numbers)), t.offset, t.dtype.itemsize, kind)
            if isinstance(t, OnDisk) and (kind := KINDS[t.dtype]) is not None else (0, 0, 0, 0)
            for model in models for t in model
        )  # fmt: skip
        self.fields = np.fromiter(fields, (np.int64, 4), math.prod(shape)).reshape(*shape, 4)
        """For each cell: the source's number, the offset, the bytes of a value or else zero, and its kind."""
        self.sources = list(numbers)


def _taken[Item](items: deque[Item]) -> Iterator[Item]:
    """Other threads may be taking them too."""
    with suppress(IndexError):
        while True:
            yield items.popleft()


class _Page:
    """Coordinates `start` to `stop`. A client's values are fetched when a job first asks for them."""

    def __init__(self, pages: "Pages", start: int, stop: int) -> None:
        self.models, self.places, self.spare = pages.models, pages.places, pages.spare
        self.buffers: list[Array] = []
        self.start, self.stop = start, stop
        self.first = int(pages.starts.searchsorted(start, "right")) - 1
        last = int(pages.starts.searchsorted(stop))
        self.starts = pages.starts[self.first : last + 1]
        self.cells = pages.cells[:, self.first : last].copy()
        self.absent = pages.indirect[:, self.first : last].copy()
        self.arrays: list[Array] = []
        self.complete = False
        self.reads: deque[tuple[Bytes, int, memoryview]] = deque()
        self.unfinished, self.error = 0, cast(BaseException | None, None)
        self.turn = threading.Condition()

    def __del__(self) -> None:
        self.spare += self.buffers  # new memory costs more than the read that fills it

    def table(self, clients: Array) -> Table:
        with self.turn:
            if not self.complete and self.absent[clients].any():
                self._fetch(np.unique(clients))
        if self.unfinished:
            self._share_reads()
        return Table(self.cells.take(clients, 0), self.starts, self)

    def _share_reads(self) -> None:
        """Every thread that needs the page helps to read it."""
        done = 0
        try:
            for source, offset, buffer in _taken(self.reads):
                source.read_into(offset, buffer)
                done += 1
        except BaseException as error:
            self.error = error
        with self.turn:
            self.unfinished -= done
            self.turn.notify_all()
            self.turn.wait_for(lambda: self.error or not self.unfinished)
        if self.error:
            raise self.error

    def _fetch(self, clients: Array) -> None:
        rows, columns = self.absent[clients].nonzero()
        rows, begins = clients[rows], self.starts[columns]
        lows, highs = np.maximum(self.start - begins, 0), np.minimum(self.starts[columns + 1], self.stop) - begins
        places = self.places.fields[rows, columns + self.first]
        on_disk = places[:, 2] > 0
        if (some := on_disk.nonzero()[0]).size:
            self.cells[rows[some], columns[some]] = self._plan_reads(places[some], lows[some], highs[some])
        if (rest := (~on_disk).nonzero()[0]).size:
            self.cells[rows[rest], columns[rest]] = self._copy(rows[rest], columns[rest], lows[rest], highs[rest])
        self.absent[clients] = False
        self.complete = not self.absent.any()

    def _plan_reads(self, places: Array, lows: Array, highs: Array) -> Array:
        """The cells of these pieces, which will lie end to end in one buffer. Neighbours in a file take one read."""
        sources, offsets, itemsizes, kinds = places.T
        begins, ends = offsets + lows * itemsizes, offsets + highs * itemsizes
        stops = (ends - begins).cumsum()
        starts, buffer = stops - (ends - begins), self._buffer(int(stops[-1]))
        firsts = np.concatenate([[True], (sources[1:] != sources[:-1]) | (begins[1:] != ends[:-1])]).nonzero()[0]
        self.unfinished += len(firsts)
        view, bounds = buffer.data, pairwise([*starts[firsts].tolist(), int(stops[-1])])
        for source, begin, (low, high) in zip(sources[firsts].tolist(), begins[firsts].tolist(), bounds, strict=True):
            self.reads.append((self.places.sources[source], begin, view[low:high]))
        # A cell points to where its tensor starts, which for a piece lies before the piece.
        return moved(kinds, buffer.ctypes.data + starts - lows * itemsizes)

    def _buffer(self, size: int) -> Array:
        buffer = next(_taken(self.spare), None)
        self.buffers.append(np.empty(size, np.uint8) if buffer is None or len(buffer) < size else buffer)
        return self.buffers[-1]

    def _copy(self, rows: Array, columns: Array, lows: Array, highs: Array) -> Array:
        tensors = [self.models[row][t] for row, t in zip(rows.tolist(), (columns + self.first).tolist(), strict=True)]
        pieces = map(read_range, tensors, lows.tolist(), highs.tolist())
        arrays = [np.ascontiguousarray(values, FLOAT64 if KINDS[values.dtype] is None else None) for values in pieces]
        self.arrays += arrays
        return moved(cells_of(arrays), -lows * [array.itemsize for array in arrays])


class Pages:
    """The windows of a matrix some of whose cells are `indirect`.

    A page is one job for tensors that must be copied. For files it is as many jobs as the cache and the memory
    budget allow. No result depends on its length.
    """

    def __init__(
        self, models: Sequence[Sequence[Tensor]], starts: Array, cells: Array, indirect: Array, span: int
    ) -> None:
        self.models, self.starts, self.cells, self.indirect = models, starts, cells, indirect
        self.places, self.spare = _Places(models, cells.shape), deque[Array]()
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
            page = self._held[threading.get_ident()] = self._page(first)
            yield max(first, start), last, page.table(clients)
        if stop == self.size:
            self._held.clear()
            self.spare.clear()

    def _page(self, start: int) -> _Page:
        with self._turn:
            page = self._live.get(start)
            if page is None:
                page = self._live[start] = _Page(self, start, min(start + self.length, self.size))
            return page


def _jobs_a_page(models: Sequence[Sequence[Tensor]], size: int, span: int) -> int:
    dtypes = [{tensor.dtype for tensor in model if isinstance(tensor, OnDisk)} for model in models]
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
    page_bytes = min(budget.get() // 2 // pages, max(_CACHED_BYTES, _WORTH_A_READ * len(widths)))
    return max(page_bytes // column // span, 1)
