"""What the records in a torch file's pickle stand for: tensors, containers and plain values."""

import argparse
import io
import math
import re
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from fedmeld.errors import ModelError
from fedmeld.files.formats.limits import checked_shape
from fedmeld.files.formats.pickles import MOST_INSTRUCTIONS, PERSISTENT, Record, key_of
from fedmeld.models.quantised import refusal
from fedmeld.models.tensors import DType, bfloat16

STORAGES = {
    "DoubleStorage": "float64", "FloatStorage": "float32", "HalfStorage": "float16", "BFloat16Storage": "bfloat16",
    "LongStorage": "int64", "IntStorage": "int32", "ShortStorage": "int16", "CharStorage": "int8",
    "ByteStorage": "uint8", "BoolStorage": "bool",
}  # fmt: skip
_WIDE_STORAGES = {"ComplexDoubleStorage": 16, "ComplexFloatStorage": 8, "QInt32Storage": 4}
_DTYPES = {*STORAGES.values(), "uint16", "uint32", "uint64"}
_QUANTISED = re.compile(r"float[48]_|int[1-7]$|_rebuild_qtensor|torchao|quanto|bitsandbytes")
_MOST_DEPTH = 32
_LONGEST_PATH = 2000


@dataclass(frozen=True, slots=True)
class Saved:
    """A tensor as the pickle describes it. A flaw matters only if it turns out to be part of the model."""

    storage: str | io.BytesIO = ""
    """The key of its values, or a NumPy array's own."""
    offset: int = 0
    shape: tuple[int, ...] = (1,)
    strides: tuple[int, ...] = (1,)
    dtype: DType = np.dtype(np.float32)  # noqa: RUF009
    is_parameter: bool = False
    flaw: Callable[[str], ModelError] | None = None


def _unusable(kind: str) -> Saved:
    if _QUANTISED.search(kind):
        return Saved(flaw=lambda subject: refusal(f"{subject} is {kind!r:.60}"))
    return Saved(flaw=lambda subject: ModelError(f"{subject} is not a dense array of real numbers ({kind!r:.60})"))


def _dtype(name: str) -> DType:
    return bfloat16() if name == "bfloat16" else np.dtype(name)


def storage_of(reference: Any) -> tuple[str, str, int] | None:
    """Its key, its dtype's name or else its class's, and the bytes of one value."""
    match reference:
        case Record(kind, ("storage", Record(storage), str(key), _, _, *view)) if kind == PERSISTENT and not any(view):
            name = storage.rpartition(".")[2]
            itemsize = _dtype(STORAGES[name]).itemsize if name in STORAGES else _WIDE_STORAGES.get(name, 1)
            return key_of(key), STORAGES.get(name, name), itemsize
    return None


def _tensor(function: str, reference: Any, offset: Any, shape: Any, strides: Any, *rest: Any) -> Saved:
    key, dtype, _ = storage_of(reference) or ("", "no storage", 0)
    flags = rest[2:]
    if function.endswith("v3"):
        dtype, flags = flags[0].kind.removeprefix("torch."), flags[1:]
    if dtype not in _DTYPES or any(flags):
        return _unusable("a negated view" if dtype in _DTYPES else dtype)
    shape = checked_shape(key, shape)
    if len(strides) != len(shape) or not all(type(n) is int and 0 <= n < 2**63 for n in (offset, *strides)):
        raise ValueError("a tensor has impossible strides")
    return Saved(key, offset, shape, tuple(strides), _dtype(dtype))


def _numpy_dtype(record: Any) -> DType | None:
    match record:
        case Record("numpy.dtype", (str(code), *_), (_, "<" | "|", *_)) if re.fullmatch(r"f[248]|[iu][1248]|b1", code):
            return np.dtype(code)
    return None


class Unpacker:
    """Makes a tree of what a pickle holds, in time that is in proportion to its length."""

    def __init__(self, length: int) -> None:
        self._allowance = min(10_000 + length, MOST_INSTRUCTIONS)
        self._arrays = cache(self._array)
        self._encoded = cache(lambda text: text.encode("latin-1"))

    def _spend(self, cost: int) -> None:
        self._allowance -= cost
        if self._allowance < 0:
            raise ModelError("its pickle unfolds into more than the limit for its size")

    def unpack(self, value: Any, depth: int = 0, path: int = 0) -> Any:
        """Tensors become `Saved`, and objects that are more than data stay `Record`s. `path` is its name's length."""
        self._spend(1 + path // 64 + (len(value) // 64 if isinstance(value, str | bytes) else 0))
        if depth > _MOST_DEPTH or path > _LONGEST_PATH:
            return Record("a structure that is nested too deeply")
        match value:
            case dict():
                return {key: self.unpack(child, depth + 1, path + len(str(key))) for key, child in value.items()}
            case list() | tuple():
                return type(value)(self.unpack(child, depth + 1, path) for child in value)
            case Record():
                return self._object(value, lambda part: self.unpack(part, depth + 1, path))
            case bytearray():
                return Record("builtins.bytearray")
            case int() if value.bit_length() > 256:
                return Record("a huge integer")
        return value

    def _bytes(self, value: Any) -> Any:
        match value:
            case Record("_codecs.encode", (str(text), "latin1")):
                return self._encoded(text)
            case Record("__builtin__.bytes" | "builtins.bytes", ()):
                return b""
        return value if isinstance(value, bytes | bytearray) else None

    def _object(self, record: Record, unpack: Callable[[Any], Any]) -> Any:
        kind = record.kind.replace("numpy.core.", "numpy._core.").removeprefix("torch._utils.")
        match kind, record.arguments:
            case _, None:
                return record
            case "_rebuild_tensor" | "_rebuild_tensor_v2" | "_rebuild_tensor_v3", arguments if len(arguments) < 9:
                return _tensor(kind, *arguments)
            case "_rebuild_parameter" | "_rebuild_parameter_with_state", (data, _, _) | (data, _, _, _):
                return replace(data, is_parameter=True) if isinstance(data := unpack(data), Saved) else record
            case "_rebuild_device_tensor_from_cpu_tensor" | "_rebuild_device_tensor_from_numpy", (data, _, _, _):
                return unpack(data)
            case "torch._tensor._rebuild_from_type_v2", (Record(function), Record(cls), tuple(arguments), _):
                is_plain = cls in ("torch.Tensor", "torch.nn.parameter.Parameter", "torch.nn.parameter.Buffer")
                return unpack(Record(function, arguments)) if is_plain else _unusable(cls)
            case _ if kind.startswith("_rebuild_"):
                return _unusable(kind)
            case "numpy._core.multiarray.scalar", (dtype, content) if dtype := _numpy_dtype(dtype):
                return np.frombuffer(self._bytes(content), dtype).item()
            case "numpy._core.multiarray._reconstruct" | "numpy._core.numeric._frombuffer", _:
                return self._arrays(record)
            case "argparse.Namespace", _ if type(record.state) is dict:
                return argparse.Namespace(**{str(key): child for key, child in unpack(record.state).items()})
            case "torch.Size", (tuple(sizes),):
                return unpack(sizes)
            case "collections.OrderedDict", (list(pairs),):  # as Python 2 wrote it
                self._spend(len(pairs))
                return OrderedDict(unpack({key_of(key): child for key, child in pairs}))
            case "collections.OrderedDict", _:
                return OrderedDict(unpack(record.entries))
            case _ if record.entries:
                return unpack(record.entries)
            case _, parts if re.fullmatch(r"pathlib\.(_local\.)?\w*Path", kind):
                return Path(*parts) if all(type(part) is str for part in unpack(parts)) else record
        content = self._bytes(record)
        return record if content is None else unpack(content)

    def _array(self, record: Record) -> Any:
        match record.state or record.arguments:
            case (_, tuple(shape), described, bool(order), content) | (
                content,
                described,
                tuple(shape),
                "C" | "F" as order,
            ):
                if (dtype := _numpy_dtype(described)) is None:
                    return record
                shape, content, fortran = checked_shape("array", shape), self._bytes(content), order in (True, "F")
                if len(content) != math.prod(shape) * dtype.itemsize:
                    raise ValueError("an array's shape does not fit its bytes")
                self._spend(len(content) // 64)
                strides = tuple(math.prod(shape[:axis] if fortran else shape[axis + 1 :]) for axis in range(len(shape)))
                return Saved(io.BytesIO(content), 0, shape, strides, dtype)
        return record
