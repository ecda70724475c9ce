"""Models as Flower carries them, one .npy blob a tensor, read in place."""

import io
import math
from collections.abc import Sized
from functools import lru_cache

import numpy as np
from flwr.app import Array as FlowerArray
from flwr.app import ArrayRecord

from fedmeld.errors import ModelError
from fedmeld.models.containers import Flat, positions
from fedmeld.models.tensors import Array, DType, bfloat16, is_floating

type Blobs = list[bytes] | dict[str, bytes]
"""Unnamed in the classic interface, and named in the Message one."""

MOST_TENSORS = 100_000
LONGEST_HEADER = 1024
NUMPY = "numpy.ndarray"

_LENGTH_BYTES = {b"\x93NUMPY\x01\x00": 2, b"\x93NUMPY\x02\x00": 4}


@lru_cache(maxsize=4096)  # parsing takes 30 times as long as the view, and every client sends the same headers
def _parsed(header: bytes) -> tuple[tuple[int, ...], DType, bool, int]:
    read = np.lib.format.read_array_header_1_0 if header[6] == 1 else np.lib.format.read_array_header_2_0
    try:
        shape, fortran, dtype = read(io.BytesIO(header[8:]))
    except Exception:  # Python's own parser is behind it, with errors of every kind
        raise ModelError("has a damaged .npy header") from None
    if dtype == "V2":
        dtype = bfloat16()
    if not is_floating(dtype) and dtype.kind not in "iub":
        raise ModelError(f"holds {'pickled objects' if dtype.hasobject else dtype.name}, not real numbers")
    if any(length < 0 for length in shape):
        raise ModelError("has a negative length in its shape")
    return shape, dtype, fortran, math.prod(shape) * dtype.itemsize


def view(blob: bytes) -> Array:
    """The tensor in a blob, read-only and not copied."""
    width = _LENGTH_BYTES.get(blob[:8]) if isinstance(blob, bytes) else None
    if width is None:
        raise ModelError("is not in .npy format")
    start = 8 + width + int.from_bytes(blob[8 : 8 + width], "little")
    if start > LONGEST_HEADER:
        raise ModelError(f"has a header above the limit of {LONGEST_HEADER} bytes")
    shape, dtype, fortran, size = _parsed(blob[:start])
    if size != len(blob) - start:
        raise ModelError(f"claims the shape {shape!s:.80} of {dtype.name}, but has {len(blob) - start} bytes")
    try:
        array: Array = np.ndarray(shape, dtype, blob, start, order="F" if fortran else "C")
    except (ValueError, TypeError):
        raise ModelError(f"has the impossible shape {shape!s:.80}") from None
    return array if array.flags.aligned else array.copy()


def encoded(array: Array) -> bytes:
    """What `np.save` writes, in one copy."""
    array, header = np.asarray(array, order="C"), io.BytesIO()
    np.lib.format.write_array_header_1_0(header, np.lib.format.header_data_from_array_1_0(array))
    return b"".join((header.getvalue(), array.reshape(-1).view(np.uint8).data))


def check_count(tensors: Sized, most: int = MOST_TENSORS) -> None:
    if not 0 < len(tensors) <= most:
        raise ModelError(f"it has {len(tensors)} tensors, and may have from 1 to {most}")


def decode(blobs: Blobs) -> Flat:
    """Views of a model's tensors. All have the same `source`, since clients may well send the very same bytes."""
    check_count(blobs)
    names = tuple(blobs) if isinstance(blobs, dict) else positions(len(blobs))
    tensors: list[Array] = []
    try:
        for blob in blobs.values() if isinstance(blobs, dict) else blobs:
            tensors.append(view(blob))  # noqa: PERF401
    except ModelError as error:
        raise ModelError(f"tensor {names[len(tensors)]!r:.80} {error}") from None
    return Flat(names, list(tensors), dict(zip(names, tensors, strict=True)) if isinstance(blobs, dict) else tensors)


def encode(model: list[Array] | dict[str, Array]) -> Blobs:
    if isinstance(model, dict):
        return {name: encoded(tensor) for name, tensor in model.items()}
    return list(map(encoded, model))


def from_record(record: ArrayRecord) -> dict[str, bytes]:
    if len(record):
        check_count(record)
    return {name: array.data for name, array in record.items()}


def to_record(blobs: Blobs) -> ArrayRecord:
    named = blobs if isinstance(blobs, dict) else dict(zip(positions(len(blobs)), blobs, strict=True))
    record = ArrayRecord()
    for name, blob in named.items():
        tensor = view(blob)
        record[name] = FlowerArray(tensor.dtype.name, tensor.shape, NUMPY, blob)
    return record
