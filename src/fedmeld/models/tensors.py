"""Single tensors: NumPy views of torch's, and reading part of one that kernels cannot address."""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence, ValuesView
from contextlib import suppress
from functools import cache
from operator import attrgetter
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from fedmeld.errors import FedmeldError, ModelError
from fedmeld.models.quantised import is_code, refusal

type Array = NDArray[Any]
type DType = np.dtype[Any]

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
CHUNK_BYTES = 4 * 1024 * 1024
_nbytes = attrgetter("nbytes")


class Remote(ABC):
    """A tensor outside this process's memory, which is read a range at a time."""

    __slots__ = ()

    shape: tuple[int, ...]
    dtype: DType

    @abstractmethod
    def read(self, start: int, stop: int) -> Array:
        """Values `start` to `stop` in C order."""

    def location(self) -> object:
        """Equal for two tensors of one shape if they are the same stored numbers."""
        return id(self)


class Bytes(ABC):
    """Bytes outside memory, such as a file's."""

    @abstractmethod
    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fill the whole buffer."""


class OnDisk(Remote):
    """A `Remote` whose values map to bytes in C order from `offset` on, so that neighbours can be read together."""

    __slots__ = ()

    source: Bytes
    offset: int


type Tensor = Array | Remote


class DeviceTensor(Remote):
    """A torch tensor on an accelerator."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor.detach()
        self.shape, self.dtype = tuple(tensor.shape), _host_view(tensor.new_empty(0, device="cpu")).dtype

    def read(self, start: int, stop: int) -> Array:
        return _joined([_host_view(piece.cpu()) for piece in _pieces(self.tensor, start, stop)])

    def location(self) -> object:
        return self.tensor.device, self.tensor.data_ptr(), self.tensor.stride()


class Moved(Remote):
    """A tensor plus a delta, added as they are read, and in float64 so that a small delta is not lost."""

    def __init__(self, origin: Tensor, delta: Tensor) -> None:
        self.origin, self.delta, self.shape = origin, delta, origin.shape
        self.dtype = FLOAT64 if is_floating(origin.dtype) else origin.dtype

    def read(self, start: int, stop: int) -> Array:
        origin, delta = (read_range(tensor, start, stop).astype(self.dtype) for tensor in (self.origin, self.delta))
        moved: Array = origin ^ delta if self.dtype == bool else origin + delta
        return moved


@cache
def bfloat16() -> DType:
    import ml_dtypes  # takes a second, so only models that hold bfloat16 pay for it

    return cast(DType, np.dtype(ml_dtypes.bfloat16))


@cache
def is_floating(dtype: DType) -> bool:
    return dtype.name in ("float16", "bfloat16", "float32", "float64")


def largest(dtype: DType) -> float:
    """The greatest finite value of a floating dtype."""
    return (2 - 2**-7) * 2.0**127 if dtype.name == "bfloat16" else float(np.finfo(dtype).max)


def is_torch(value: object, kind: str = "Tensor") -> bool:
    """Whether the value is a torch `Tensor` or `Module`. Never imports torch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor if kind == "Tensor" else torch.nn.Module)


def as_tensor(value: Any, name: str) -> Tensor:
    """The value as an ndarray, or as a `Remote`, without a copy where it already holds numbers."""
    try:
        if is_torch(value):
            if value.is_meta:
                raise ValueError("it is on the meta device, and has no values")
            if value.is_quantized or (value.dtype.itemsize == 1 and is_code(str(value.dtype))):
                raise refusal(f"tensor {name!r:.80} is {value.dtype}")
            _check_storage(value)
            return _host_view(value) if value.is_cpu else DeviceTensor(value)
        if type(value) is np.ndarray or isinstance(value, Remote):
            return value
        if isinstance(value, Iterator | ValuesView):
            raise TypeError(f"it is a {type(value).__name__}; put list() around it")
        if isinstance(value, np.ndarray) and np.ma.is_masked(value):
            raise ValueError("some of its values are masked")
        return np.asarray(value)
    except ModelError:
        raise
    except (TypeError, ValueError, RuntimeError) as error:
        raise ModelError(f"tensor {name!r} is not a dense array of numbers ({error})") from error


def _check_storage(tensor: Any) -> None:
    """FSDP frees a storage and leaves its views their shapes. torch does not check, and reading one would crash."""
    size = tensor.numel()
    if size and not tensor.is_contiguous():
        size = extent(tensor.shape, tensor.stride())
    if size and (tensor.storage_offset() + size) * tensor.itemsize > tensor.untyped_storage().nbytes():
        raise ValueError("its storage has been freed; under FSDP, take a full state dict")


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many values lie from a tensor's first to its last."""
    return 0 if 0 in shape else 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))


def as_tensors(values: list[Any], names: Sequence[str]) -> list[Tensor]:
    """`as_tensor` of each, with no Python call for each where all are plain arrays or plain CPU tensors."""
    kinds = set(map(type, values))
    if kinds == {np.ndarray}:
        return values
    if (torch := sys.modules.get("torch")) and kinds == {torch.Tensor}:
        with suppress(TypeError, RuntimeError):  # bfloat16, on a device, or needing gradients
            sizes = list(map(torch.UntypedStorage.nbytes, map(torch.Tensor.untyped_storage, values)))
            whole = not any(map(torch.Tensor.storage_offset, values)) and all(map(torch.Tensor.is_contiguous, values))
            if whole and sizes == list(map(_nbytes, values)):
                return list(map(torch.Tensor.numpy, values))
    return list(map(as_tensor, values, names))


def _host_view(tensor: Any) -> Array:
    torch = sys.modules["torch"]
    if tensor.dtype is torch.bfloat16:
        return cast(Array, tensor.detach().view(torch.int16).numpy().view(bfloat16()))
    return cast(Array, (tensor.detach() if tensor.requires_grad else tensor).numpy())


def to_torch(array: Array, device: str) -> Any:
    try:
        import torch
    except ImportError as error:
        raise FedmeldError("A torch model in memory needs PyTorch: pip install 'fedmeld[torch]'") from error

    if array.dtype.kind not in "fiub":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(device)
    return torch.from_numpy(array).to(device)


def native(values: Array) -> Array:
    """In this machine's byte order."""
    return values if values.dtype.isnative else values.astype(values.dtype.newbyteorder())


def read_range(tensor: Tensor, start: int, stop: int) -> Array:
    """Values `start` to `stop` in C order. Copies no more than a few times that many."""
    if start == stop:
        return np.empty(0, tensor.dtype)
    if isinstance(tensor, Remote):
        return tensor.read(start, stop)
    return _joined(list(_pieces(tensor, start, stop)))


def chunks(tensor: Tensor) -> Iterator[Array]:
    """All the values in C order, a few megabytes at a time."""
    size, length = math.prod(tensor.shape), CHUNK_BYTES // max(tensor.dtype.itemsize, 1)
    for start in range(0, size, length):
        yield read_range(tensor, start, min(start + length, size))


def read_whole(tensor: Tensor) -> Array:
    if isinstance(tensor, Remote):
        return read_range(tensor, 0, math.prod(tensor.shape)).reshape(tensor.shape)
    return tensor


def _joined(pieces: list[Array]) -> Array:
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


def _pieces(array: Any, start: int, stop: int) -> Iterator[Any]:
    inner = math.prod(array.shape[1:])
    if array.ndim <= 1:
        yield array.reshape(-1)[start:stop]
    elif inner <= stop - start:
        skipped = start // inner
        yield array[skipped : -(-stop // inner)].reshape(-1)[start - skipped * inner : stop - skipped * inner]
    else:
        for row in range(start // inner, -(-stop // inner)):
            yield from _pieces(array[row], max(start - row * inner, 0), min(stop - row * inner, inner))


def memory_of(tensor: Tensor) -> object:
    """Equal for two tensors of one shape if they are the same numbers in memory."""
    return tensor.location() if isinstance(tensor, Remote) else (tensor.ctypes.data, tensor.strides)


def same_values(first: Tensor, second: Tensor) -> bool:
    """Of two tensors of one shape."""
    if first is second or (memory_of(first), first.dtype) == (memory_of(second), second.dtype):
        return True
    size, length = math.prod(first.shape), CHUNK_BYTES // 8
    ranges = ((start, min(start + length, size)) for start in range(0, size, length))
    return all(np.array_equal(read_range(first, *span), read_range(second, *span), equal_nan=True) for span in ranges)
