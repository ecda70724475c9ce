"""NumPy's .npy and .npz."""

import io
import math
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from fedmeld.errors import ModelError
from fedmeld.files.disk import File, FileTensor, Spool
from fedmeld.files.formats.archives import new_member, open_archive, place_of
from fedmeld.files.formats.limits import checked_shape
from fedmeld.files.formats.strided import in_c_order
from fedmeld.models.containers import Model, flatten
from fedmeld.models.quantised import refusal
from fedmeld.models.tensors import CHUNK_BYTES, Array, DType, Tensor, bfloat16, chunks, native

_MOST_HEADER_BYTES = 10_240  # NumPy refuses a longer one too, but only once it has read it


def real_dtype(name: str, dtype: DType) -> DType:
    """The dtype that a file's stands for, if it is one of real numbers."""
    if dtype == "V2":  # NumPy has no name for bfloat16, and saves it as two opaque bytes
        return bfloat16()
    if dtype == "V1":
        raise refusal(f"tensor {name!r:.80} is an 8-bit float")
    if dtype.kind not in "fiub":
        held = "Python objects, which are unsafe to load" if dtype.hasobject else f"{dtype!s:.40}, not real numbers"
        raise ModelError(f"tensor {name!r:.80} holds {held}")
    return dtype


def _header(name: str, beginning: bytes, size: int) -> tuple[int, tuple[int, ...], DType, bool]:
    """Where the values start, their shape and dtype, and whether they lie in Fortran order."""
    stream = io.BytesIO(beginning)
    read = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, fortran, dtype = read(stream)
    dtype = real_dtype(name, dtype)
    described = stream.tell() + math.prod(checked_shape(name, shape)) * dtype.itemsize
    if described != size:
        raise ValueError(f"the header of {name!r:.40} describes {described:,} bytes, and it has {size:,}")
    return stream.tell(), shape, dtype, fortran


def _ordered(tensor: FileTensor, fortran: bool, spool: Spool) -> FileTensor:
    strides = [math.prod(tensor.shape[:axis]) for axis in range(len(tensor.shape))]
    return in_c_order(tensor, strides, spool) if fortran else tensor


def open_npy(file: File, spool: Spool) -> Model:
    start, shape, dtype, fortran = _header("array", file.bytes(0, _MOST_HEADER_BYTES), file.size)
    return _ordered(FileTensor(file, start, shape, dtype), fortran, spool)


def open_npz(file: File, spool: Spool) -> Model:
    tensors = {}
    with open_archive(file) as archive:
        for member in archive.infolist():
            name = member.filename.removesuffix(".npy")
            if name in tensors:
                raise ValueError("two members have one name")
            with archive.open(member) as stream:
                beginning = stream.read(_MOST_HEADER_BYTES)
                start, shape, dtype, fortran = _header(name, beginning, member.file_size)
                content = _rest(stream, beginning[start:], member.file_size - start)
                if (place := place_of(member, file)) is None:
                    tensor = spool.store(shape, dtype, content)
                else:
                    tensor = FileTensor(file, place + start, shape, dtype)
                    for _ in content:  # zipfile compares the checksum at the end
                        pass
            tensors[name] = _ordered(tensor, fortran, spool)
    return tensors


def _rest(stream: IO[bytes], content: bytes, size: int) -> Iterator[Array]:
    while content := content or stream.read(CHUNK_BYTES):
        yield np.frombuffer(content, np.uint8)
        size, content = size - len(content), b""
    if size:
        raise ValueError("a member is shorter than it claims")


def _save(stream: IO[bytes], tensor: Tensor) -> None:
    npy.write_array_header_1_0(
        stream, {"descr": native(np.empty(0, tensor.dtype)).dtype.str, "fortran_order": False, "shape": tensor.shape}
    )
    write_values(stream, tensor)


def write_values(stream: IO[bytes], tensor: Tensor) -> None:
    for chunk in chunks(tensor):
        stream.write(np.ascontiguousarray(native(chunk)).view(np.uint8).data)


def check_single(count: int) -> None:
    if count > 1:
        raise ModelError(f"a .npy file holds one array, and the model has {count}; use .npz")


def write_npy(path: Path, model: Model, _: dict[str, str]) -> None:
    tensors = flatten(model).tensors
    check_single(len(tensors))
    with path.open("wb") as stream:
        _save(stream, tensors[0])


def write_npz(path: Path, model: Model, _: dict[str, str]) -> None:
    flat = flatten(model)
    with zipfile.ZipFile(path, "w") as archive:
        for name, tensor in zip(flat.names, flat.tensors, strict=True):
            with new_member(archive, f"{name}.npy") as stream:
                _save(stream, tensor)
