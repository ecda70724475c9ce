"""Tensors that stay in their files, and are mapped or read a range at a time."""

import io
import math
import mmap
import os
import stat
import tempfile
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from fedmeld.errors import FedmeldError, ModelError
from fedmeld.models.tensors import Array, DType, Mapped, Tensor, chunks, read_whole

_LEAST_MAPPED = 512 * 1024  # fewer bytes are quicker to copy
_maps: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def _may_map() -> bool:
    """Each map holds a descriptor, so maps get only a share of the limit on open files."""
    return len(_maps) < (min(os.sysconf("SC_OPEN_MAX"), 4096) // 4 if hasattr(os, "sysconf") else 1024)


class Source(ABC):
    """Bytes on disk."""

    @abstractmethod
    @contextmanager
    def opened(self) -> Iterator[io.FileIO]: ...

    def view(self, offset: int, length: int) -> Array:
        """These bytes, which leave memory with the last array over them."""
        with self.opened() as file:
            if length >= _LEAST_MAPPED and _may_map():
                slack = offset % mmap.ALLOCATIONGRANULARITY
                pages = mmap.mmap(file.fileno(), slack + length, access=mmap.ACCESS_READ, offset=offset - slack)
                _maps.add(pages)
                if hasattr(mmap, "MADV_SEQUENTIAL"):
                    pages.madvise(mmap.MADV_SEQUENTIAL)
                return np.frombuffer(pages, np.uint8, length, slack)
            content, done = np.empty(length, np.uint8), 0
            file.seek(offset)
            while done < length and (count := file.readinto(content.data[done:])):
                done += count
            if done < length:
                raise ModelError(f"The file {file.name!r} became shorter while it was being read.")
            return content


class File(Source):
    """A file as it was when first seen. It is open only during a read, so there may be any number."""

    def __init__(self, path: Path) -> None:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # opening a pipe would wait for ever
            raise ModelError("it is not a regular file")
        self.path, self.size = path.absolute(), status.st_size
        self._version = _version(status)

    @contextmanager
    def opened(self) -> Iterator[io.FileIO]:
        try:
            file = io.FileIO(self.path)
        except OSError as error:
            raise ModelError(f"The file {str(self.path)!r} cannot be opened ({error.strerror}).") from error
        with file:
            # Or a client could show one model to the pass that measures, and another to the pass that sums.
            if _version(os.fstat(file.fileno())) != self._version:
                raise ModelError(f"The file {str(self.path)!r} changed while it was being read.")
            yield file

    def check_unchanged(self) -> None:
        with self.opened():
            pass

    def bytes(self, offset: int, length: int) -> bytes:
        """No more than the file has."""
        return self.view(offset, max(min(length, self.size - offset), 0)).tobytes()


def _version(status: os.stat_result) -> tuple[int, ...]:
    # The time of the last change of status cannot be set back, unlike that of the last write.
    return status.st_ino, status.st_size, status.st_mtime_ns, 0 if os.name == "nt" else status.st_ctime_ns


class FileTensor(Mapped):
    """A tensor that lies in C order from `offset` on."""

    __slots__ = ("dtype", "offset", "shape", "source")

    def __init__(self, source: Source, offset: int, shape: tuple[int, ...], dtype: DType) -> None:
        self.source, self.offset, self.shape, self.dtype = source, offset, shape, dtype

    def read(self, start: int, stop: int) -> Array:
        itemsize = self.dtype.itemsize
        return self.source.view(self.offset + start * itemsize, (stop - start) * itemsize).view(self.dtype)

    def location(self) -> object:
        return id(self.source), self.offset

    @staticmethod
    def read_ranges(ranges: Sequence[tuple["FileTensor", int, int]]) -> list[Array]:
        """Neighbours in a file take one read."""
        values: list[Array] = []
        run: list[tuple[int, int, DType]] = []
        source = None

        def read_run() -> None:
            if source is not None:
                first = run[0][0]
                content = source.view(first, run[-1][1] - first)
                values.extend(content[begin - first : end - first].view(dtype) for begin, end, dtype in run)
                run.clear()

        for tensor, start, stop in ranges:
            begin, end = tensor.offset + start * tensor.dtype.itemsize, tensor.offset + stop * tensor.dtype.itemsize
            if tensor.source is not source or begin != run[-1][1]:
                read_run()
                source = tensor.source
            run.append((begin, end, tensor.dtype))
        read_run()
        return values


def write_fully(file: io.FileIO, offset: int, values: Array) -> None:
    content = np.ascontiguousarray(values).reshape(-1).view(np.uint8).data
    file.seek(offset)
    while content:
        content = content[file.write(content) :]


class Spool(Source):
    """Copies of tensors: the first `held` bytes in memory, and the rest in one nameless temporary file."""

    def __init__(self, held: int = 0) -> None:
        self._room, self._end = held, 0
        self._file: io.FileIO | None = None
        self._turn = threading.Lock()

    @contextmanager
    def opened(self) -> Iterator[io.FileIO]:
        with self._turn:
            if self._file is None:
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (it lives as long as its tensors)
                weakref.finalize(self, self._file.close)
            yield self._file

    def copy(self, tensor: Tensor) -> Tensor:
        size = math.prod(tensor.shape) * tensor.dtype.itemsize
        if size <= self._room or tensor.dtype.hasobject:
            self._room -= size
            return np.array(read_whole(tensor), order="C")
        return self.store(tensor.shape, tensor.dtype, chunks(tensor))

    def store(self, shape: tuple[int, ...], dtype: DType, pieces: Iterable[Array]) -> FileTensor:
        """Write a tensor whose bytes come as consecutive pieces."""
        tensor = self.reserve(shape, dtype)
        offset = tensor.offset
        for piece in pieces:
            self._write(offset, piece)
            offset += piece.nbytes
        return tensor

    def reserve(self, shape: tuple[int, ...], dtype: DType) -> FileTensor:
        """Room for a tensor that `put` fills."""
        tensor = FileTensor(self, self._end, shape, dtype)
        self._end += math.prod(shape) * dtype.itemsize
        return tensor

    def put(self, tensor: FileTensor, start: int, values: Array) -> None:
        self._write(tensor.offset + start * tensor.dtype.itemsize, values)

    def _write(self, offset: int, values: Array) -> None:
        try:
            with self.opened() as file:
                write_fully(file, offset, values)
        except OSError as error:  # not a ModelError, which would be blamed on a client
            raise FedmeldError(
                f"Cannot write a temporary file in {tempfile.gettempdir()!r} ({error.strerror}). "
                "Set TMPDIR to a folder with more room."
            ) from error
