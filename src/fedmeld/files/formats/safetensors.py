"""Safetensors. The library can neither tell where a tensor lies nor write one in pieces."""

import io
import json
import math
import os
import threading
from collections.abc import Callable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from fedmeld.errors import ModelError
from fedmeld.files.disk import File, FileTensor, Spool, write_fully
from fedmeld.files.formats.limits import check_count, check_header, checked_shape, parse_json
from fedmeld.models.containers import Model, flatten
from fedmeld.models.quantised import refusal
from fedmeld.models.tensors import Array, DType, Tensor, bfloat16, chunks, native

_DTYPES = {
    "F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "BOOL": "bool",
    "I64": "int64", "I32": "int32", "I16": "int16", "I8": "int8",
    "U64": "uint64", "U32": "uint32", "U16": "uint16", "U8": "uint8",
}  # fmt: skip
_CODES = {name: code for code, name in _DTYPES.items()}
_METADATA = "__metadata__"
_SENT_BYTES = 16 * 1024 * 1024

Put = Callable[[str, int, Array], None]
"""Writes a named tensor's values from a place on."""


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class _Header(NamedTuple):
    tensors: dict[str, tuple[int, tuple[int, ...], DType]]
    metadata: dict[str, str]
    file_size: int


def _dtype(name: str, code: str) -> DType:
    if code.startswith(("F8_", "F6_", "F4")):
        raise refusal(f"tensor {name!r:.80} is {code:.20}")
    if code not in _DTYPES:
        raise ModelError(f"tensor {name!r:.80} is {code!r:.20}, which cannot be merged")
    return bfloat16() if code == "BF16" else np.dtype(_DTYPES[code])


@lru_cache(maxsize=16)  # clients' headers mostly agree, and then share their names and shapes
def _parse(content: bytes) -> _Header:
    entries = parse_json(content, "its header")
    metadata = entries.pop(_METADATA, None) or {}
    if not all(isinstance(value, str) for value in metadata.values()):
        raise ValueError("its metadata is not text")
    check_count(len(entries))
    tensors, places, body = {}, [], 8 + len(content)
    for name, entry in entries.items():
        spec = Spec(checked_shape(name, entry["shape"]), _dtype(name, entry["dtype"]))
        begin, end = entry["data_offsets"]
        if type(begin) is not int or end - begin != spec.nbytes:
            raise ValueError(f"the shape of {name!r:.60} does not fit its bytes")
        tensors[name] = body + begin, *spec
        places.append((begin, begin + spec.nbytes))
    reached = 0
    for begin, end in sorted(places):
        if begin != reached:
            raise ValueError("its tensors overlap or leave gaps")
        reached = end
    return _Header(tensors, metadata, body + reached)


def _header(file: File) -> _Header:
    return _read_header(file.bytes, file.size)


def _read_header(read: Callable[[int, int], bytes], size: int) -> _Header:
    length = int.from_bytes(read(0, 8), "little")
    if 8 + length > size:
        raise ValueError("its header would be longer than the file")
    check_header(length, "its header")
    content = read(8, length)
    header = (_parse if length < 2**20 else _parse.__wrapped__)(content)
    if header.file_size != size:
        raise ValueError(f"its header describes {header.file_size:,} bytes, and it has {size:,}")
    return header


def metadata(file: File) -> dict[str, str]:
    return dict(_header(file).metadata)


def open_tensors(file: File, _: Spool) -> Model:
    return {name: FileTensor(file, *place) for name, place in _header(file).tensors.items()}


def _encoded_header(specs: Mapping[str, Spec], metadata: Mapping[str, str]) -> tuple[bytes, dict[str, int]]:
    """The file's first bytes, and where each tensor begins, in their order in the file."""
    places, end = {}, 0
    for name in sorted(specs, key=lambda name: -specs[name].dtype.itemsize):  # which aligns every tensor
        if specs[name].dtype.name not in _CODES or name == _METADATA:
            raise ModelError(f"safetensors cannot hold the {specs[name].dtype} tensor {name!r}")
        places[name] = end, (end := end + specs[name].nbytes)
    entries: dict[str, object] = {_METADATA: dict(metadata)} if metadata else {}
    for name, (shape, dtype) in specs.items():
        entries[name] = {"dtype": _CODES[dtype.name], "shape": shape, "data_offsets": places[name]}
    header = json.dumps(entries, ensure_ascii=False, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    offsets = {name: 8 + len(header) + begin for name, (begin, _) in places.items()}
    return len(header).to_bytes(8, "little") + header, offsets


def to_bytes(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> bytes:
    header, offsets = _encoded_header({name: Spec(t.shape, t.dtype) for name, t in tensors.items()}, metadata)
    pieces = (np.ascontiguousarray(native(values)) for name in offsets for values in chunks(tensors[name]))
    return b"".join([header, *(piece.view(np.uint8).data for piece in pieces)])


def from_bytes(content: bytes | bytearray | memoryview) -> tuple[dict[str, Array], dict[str, str]]:
    """Read-only views of the tensors, and the metadata."""
    view = memoryview(content).cast("B").toreadonly()
    try:
        header = _read_header(lambda offset, length: bytes(view[offset : offset + length]), len(view))
    except ModelError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise ModelError(f"{error!s:.120}") from None
    return {
        name: np.ndarray(shape, dtype, view, at) for name, (at, shape, dtype) in header.tensors.items()
    }, header.metadata


class Writer:
    """A file whose tensors are filled in any order, by any thread."""

    def __init__(self, path: Path, specs: Mapping[str, Spec], metadata: Mapping[str, str]) -> None:
        header, self._offsets = _encoded_header(specs, metadata)
        path.write_bytes(header)
        self._file, self._turn = io.FileIO(path, "r+"), threading.Lock()
        self._unsent = 0

    def put(self, name: str, start: int, values: Array) -> None:
        """Write the tensor's values from `start` on. They must have its dtype."""
        offset = self._offsets[name] + start * values.itemsize
        with self._turn:
            write_fully(self._file, offset, native(values))
            self._unsent = (self._unsent + values.nbytes) % _SENT_BYTES
            due = self._unsent < values.nbytes
        if due and hasattr(os, "posix_fadvise"):  # starts the disk writing now, so that the last sync is short
            os.posix_fadvise(
                self._file.fileno(), max(offset + values.nbytes - _SENT_BYTES, 0), _SENT_BYTES, os.POSIX_FADV_DONTNEED
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()


def put_whole(put: Put, tensors: Mapping[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        start = 0
        for chunk in chunks(tensor):
            put(name, start, chunk)
            start += len(chunk)


def write(path: Path, model: Model, metadata: dict[str, str]) -> None:
    flat = flatten(model)
    tensors = dict(zip(flat.names, flat.tensors, strict=True))
    with Writer(path, {name: Spec(t.shape, t.dtype) for name, t in tensors.items()}, metadata) as writer:
        put_whole(writer.put, tensors)
