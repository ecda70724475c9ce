"""Tensors that stay in their files, and are read a range at a time.

Nothing is mapped: a mapped file that shrinks, or whose disk goes away, kills the process with a signal.
"""

import io
import math
import os
import stat
import tempfile
import threading
import weakref
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from fedmeld.errors import FedmeldError, ModelError
from fedmeld.models.tensors import Array, Bytes, DType, OnDisk, Tensor, chunks, read_whole

_FIRST_BYTES = 256 * 1024  # a file is kept open only once it proves longer than this
_kept_open: weakref.WeakSet["File"] = weakref.WeakSet()


def _may_keep_open() -> bool:
    """Files get only a share of the limit on descriptors. Windows could not replace an open one."""
    return hasattr(os, "preadv") and len(_kept_open) < min(os.sysconf("SC_OPEN_MAX"), 4096) // 4


class Source(Bytes):
    """Bytes on disk."""

    @abstractmethod
    @contextmanager
    def opened(self) -> Iterator[io.FileIO]: ...

    def read_into(self, offset: int, buffer: memoryview) -> None:
        with self.opened() as file:
            file.seek(offset)
            while buffer and (count := file.readinto(buffer)):
                buffer = buffer[count:]
        if buffer:
            raise ModelError(f"the file {file.name!s:.200} ends too soon")

    def read(self, offset: int, length: int) -> Array:
        content = np.empty(length, np.uint8)
        self.read_into(offset, content.data)
        return content


class File(Source):
    """A file as it was when first seen. There may be any number."""

    def __init__(self, path: Path) -> None:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # opening a pipe would wait for ever
            raise ModelError("it is not a regular file")
        self.path, self.size = path.absolute(), status.st_size
        self._version, self._descriptor = _version(status), -1

    @contextmanager
    def opened(self) -> Iterator[io.FileIO]:
        """What is read counts only if the block ends well."""
        try:
            file = io.FileIO(self.path)
        except OSError as error:
            raise ModelError(f"The file {str(self.path)!r} cannot be opened ({error.strerror}).") from error
        with file:
            self._check(file.fileno())
            yield file
            self._check(file.fileno())

    def _check(self, descriptor: int) -> None:
        # Or a client could show one model to the pass that measures, and another to the pass that sums.
        if _version(os.fstat(descriptor)) != self._version:
            raise ModelError(f"The file {str(self.path)!r} changed while it was being read.")

    def check_unchanged(self) -> None:
        with self.opened():
            pass

    def read_into(self, offset: int, buffer: memoryview) -> None:
        try:
            if self._descriptor < 0 and offset >= _FIRST_BYTES and _may_keep_open():
                with self.opened() as file:
                    descriptor = os.dup(file.fileno())
                weakref.finalize(self, os.close, descriptor)
                self._descriptor = descriptor
                _kept_open.add(self)
            if self._descriptor >= 0 and os.preadv(self._descriptor, [buffer], offset) == len(buffer):
                self._check(self._descriptor)
            else:
                super().read_into(offset, buffer)
        except OSError as error:
            raise ModelError(f"The file {str(self.path)!r} cannot be read ({error.strerror}).") from error

    def bytes(self, offset: int, length: int) -> bytes:
        """No more than the file has."""
        return self.read(offset, max(min(length, self.size - offset), 0)).tobytes()


def _version(status: os.stat_result) -> tuple[int, ...]:
    # The time of the last change of status cannot be set back, unlike that of the last write.
    return status.st_ino, status.st_size, status.st_mtime_ns, 0 if os.name == "nt" else status.st_ctime_ns


class FileTensor(OnDisk):
    """A tensor that lies in C order from `offset` on."""

    __slots__ = ("dtype", "offset", "shape", "source")
    source: Source

    def __init__(self, source: Source, offset: int, shape: tuple[int, ...], dtype: DType) -> None:
        self.source, self.offset, self.shape, self.dtype = source, offset, shape, dtype

    def read(self, start: int, stop: int) -> Array:
        itemsize = self.dtype.itemsize
        return self.source.read(self.offset + start * itemsize, (stop - start) * itemsize).view(self.dtype)

    def location(self) -> object:
        return id(self.source), self.offset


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

    def store_bytes(self, pieces: Iterable[bytes]) -> FileTensor:
        """As `store`, for a size that is known only at the end."""
        start = self._end
        for piece in pieces:
            self._write(self._end, np.frombuffer(piece, np.uint8))
            self._end += len(piece)
        return FileTensor(self, start, (self._end - start,), np.dtype(np.uint8))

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
