"""Reading and writing model files: safetensors, NumPy's and torch's."""

import errno
import json
import math
import os
import pickle
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from fedmeld.errors import FedmeldError, ModelError, listing
from fedmeld.models.atomic import replacing
from fedmeld.models.containers import Model, flatten, form_of, rebuild
from fedmeld.models.tensors import Array, DType, bfloat16, read_whole

_SAFETENSORS_DTYPES = {
    "F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "V2", "BOOL": "?",
    "I64": "<i8", "I32": "<i4", "I16": "<i2", "I8": "i1", "U64": "<u8", "U32": "<u4", "U16": "<u2", "U8": "u1",
}  # fmt: skip

# Where training scripts and Lightning keep the model, beside the epoch and the optimiser.
_CHECKPOINT_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "net")


def _restore_bfloat16(array: Array) -> Array:
    """NumPy has no name for bfloat16, and saves it as two opaque bytes."""
    return array.view(bfloat16()) if array.dtype == "V2" else np.asarray(array)


def safetensors_metadata(path: Path) -> dict[str, str]:
    with safe_open(path, "numpy") as file:
        return file.metadata() or {}


def _read_safetensors(path: Path) -> Model:
    # The library checks the header against the file, but would copy each tensor that it reads.
    safetensors_metadata(path)
    content = np.asarray(np.memmap(path, np.uint8, "r"))
    body = 8 + int.from_bytes(content[:8].tobytes(), "little")
    header = json.loads(content[8:body].tobytes())
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        if entry["dtype"] not in _SAFETENSORS_DTYPES:
            raise ModelError(f"tensor {name!r} is {entry['dtype']}, which cannot be merged")
        dtype: DType = np.dtype(_SAFETENSORS_DTYPES[entry["dtype"]])
        values = np.frombuffer(content, dtype, math.prod(entry["shape"]), body + entry["data_offsets"][0])
        tensors[name] = _restore_bfloat16(values.reshape(entry["shape"]))
    return tensors


def _read_npy(path: Path) -> Model:
    return _restore_bfloat16(np.lib.format.open_memmap(path, "r"))


def _read_npz(path: Path) -> Model:
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        return {name: _restore_bfloat16(archive[name]) for name in archive.files}


def _torch() -> Any:
    try:
        import torch
    except ImportError as error:
        raise FedmeldError("torch files need PyTorch: pip install torch") from error
    return torch


def _read_torch(path: Path) -> Model:
    try:
        content = _torch().load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise ModelError(
            "it is damaged, or holds Python objects that are unsafe to load; save `model.state_dict()`"
        ) from error
    if isinstance(content, Mapping):
        inner = [key for key in _CHECKPOINT_KEYS if isinstance(content.get(key), Mapping)]
        if len(inner) > 1:
            raise ModelError(f"it holds more than one model, under {listing(inner)}")
        return content[inner[0]] if inner else content
    return content


def _arrays(model: Model) -> dict[str, Array]:
    flat = flatten(model)
    # safetensors writes the memory as it lies, whatever the strides.
    return {name: np.asarray(read_whole(t), order="C") for name, t in zip(flat.names, flat.tensors, strict=True)}


def _write_safetensors(path: Path, model: Model, metadata: dict[str, str]) -> None:
    save_file(_arrays(model), path, metadata or None)


def _write_npy(path: Path, model: Model, _: dict[str, str]) -> None:
    array, *others = _arrays(model).values()
    if others:
        raise ModelError(f"a .npy file holds one array, and the model has {len(others) + 1}; use .npz")
    with path.open("wb") as file:
        np.save(file, array, allow_pickle=False)


def _write_npz(path: Path, model: Model, _: dict[str, str]) -> None:
    # `np.savez` takes names as keywords, so it fails on a tensor called "file".
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in _arrays(model).items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def _write_torch(path: Path, model: Model, _: dict[str, str]) -> None:
    with path.open("wb") as file:
        _torch().save(rebuild(form_of(model), _arrays(model).values(), device="cpu"), file)


class Format(NamedTuple):
    name: str
    read: Callable[[Path], Model]
    write: Callable[[Path, Model, dict[str, str]], None]


SAFETENSORS = Format("safetensors", _read_safetensors, _write_safetensors)
TORCH = Format("torch", _read_torch, _write_torch)
_FORMATS = {
    ".safetensors": SAFETENSORS,
    ".npz": Format(".npz", _read_npz, _write_npz),
    ".npy": Format(".npy", _read_npy, _write_npy),
    ".pt": TORCH,
    ".pth": TORCH,
    ".bin": TORCH,
    ".ckpt": TORCH,
}


def format_of(path: Path) -> Format:
    if path.suffix.lower() not in _FORMATS:
        raise ModelError(f"a model file's name must end in one of {', '.join(_FORMATS)}")
    return _FORMATS[path.suffix.lower()]


def read_model(name: str | os.PathLike[str]) -> Model:
    """The model in a file, mapped rather than read where the format allows."""
    path = Path(name)
    try:
        with path.open("rb") as file:
            beginning = file.read(64)
    except OSError as error:
        raise ModelError(f"it cannot be opened ({error.strerror})") from error
    if not beginning:
        raise ModelError("the file is empty")
    if beginning.startswith(b"version https://git-lfs"):
        raise ModelError("the file is only a Git LFS pointer; run `git lfs pull`")
    kind = format_of(path)
    try:
        return kind.read(path)
    except FedmeldError:
        raise
    except Exception as error:  # each library has its own zoo of errors for a damaged file
        if isinstance(error, OSError) and error.errno and error.errno != errno.EINVAL:
            raise ModelError(f"it cannot be read ({error.strerror})") from error
        cause = str(error).partition("\n")[0].partition(". ")[0][:120]
        raise ModelError(f"the file is truncated, damaged or not in {kind.name} format ({cause})") from error


def write_model(path: Path, model: Model, metadata: dict[str, str] | None = None) -> None:
    """Write atomically, in the format that the name gives. Only safetensors keeps `metadata`."""
    try:
        with replacing(path) as temporary:
            format_of(path).write(temporary, model, metadata or {})
    except (OSError, SafetensorError, RuntimeError) as error:
        raise ModelError(f"it cannot be written ({getattr(error, 'strerror', None) or error})") from error
