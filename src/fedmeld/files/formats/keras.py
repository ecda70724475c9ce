"""Keras's .weights.h5, and .keras, which is a zip file of that and the architecture. Neither needs Keras."""

import importlib.util
import json
import math
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedmeld.errors import FedmeldError, ModelError
from fedmeld.files.disk import File, FileTensor, Spool
from fedmeld.files.formats import hdf5_index, limits
from fedmeld.files.formats.archives import content_of, new_member, open_archive
from fedmeld.files.formats.numpy import real_dtype, write_values
from fedmeld.models.containers import Model, flatten
from fedmeld.models.tensors import native

CONFIG, METADATA, ASSETS = "config.json", "metadata.json", "assets/"
_WEIGHTS = "model.weights.h5"
_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_VARIABLE = re.compile(r"([^/\0]+/)*vars/[^/\0]+")
_OPTIMISER = re.compile(r"ada(m|delta|factor|grad)|nadam|sgd|rmsprop|ftrl|lamb|lion|muon", re.IGNORECASE)
MOST_SECONDS = 30


def _require_h5py() -> None:
    if importlib.util.find_spec("h5py") is None:
        raise FedmeldError("Keras files need h5py: pip install 'fedmeld[keras]'")


def _index(path: Path, start: int) -> dict[str, Any]:
    _require_h5py()
    command = [sys.executable, "-P", hdf5_index.__file__, str(path), str(start), str(limits.MOST_TENSORS)]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=MOST_SECONDS, env=variables
        )
    except subprocess.TimeoutExpired:
        raise ValueError(f"HDF5 took over {MOST_SECONDS} s to list it") from None
    if done.returncode:
        raise ValueError(done.stderr.decode(errors="replace").strip().rpartition("\n")[2] or "HDF5 crashed on it")
    found: dict[str, Any] = json.loads(done.stdout)
    if "error" in found:
        raise ModelError(found["error"])
    return found


def _optimisers(found: Mapping[str, Any]) -> tuple[str, ...]:
    """Their groups. An optimiser's first variable counts its steps, whatever attribute holds it."""
    counted = (
        name.removesuffix("vars/0")
        for name, (_, shape, code) in found["datasets"].items()
        if name.endswith("/vars/0") and not shape and code[1] in "iu"
    )
    return tuple(path for path in counted if "optimizer" in path or _OPTIMISER.search(found["owners"][path + "vars"]))


def _tensors(file: File, start: int, size: int) -> dict[str, FileTensor]:
    if file.bytes(start, len(_SIGNATURE)) != _SIGNATURE:
        raise ValueError("its weights are not HDF5")
    found, tensors, claimed = _index(file.path, start), {}, 0
    optimisers = _optimisers(found)
    for name, (offset, shape, code) in found["datasets"].items():
        if name.startswith(optimisers):
            continue
        dtype, shape = real_dtype(name, np.dtype(code)), limits.checked_shape(name, shape)
        claimed += (length := math.prod(shape) * dtype.itemsize)
        if offset is None and length:
            raise ModelError(
                f"tensor {name!r:.80} is compressed, never written or kept in another file; save it with Keras"
            )
        if length and offset + length > size:
            raise ValueError(f"{name!r:.60} is longer than the file")
        limits.check_expansion(claimed, size)
        tensors[name] = FileTensor(file, start + (offset or 0), shape, dtype)
    return tensors


def open_weights(file: File, _: Spool) -> Model:
    return _tensors(file, 0, file.size)


def open_keras(file: File, spool: Spool) -> Model:
    with open_archive(file) as archive:
        member = archive.getinfo(_WEIGHTS)
        if member.compress_type == zipfile.ZIP_STORED:
            return _tensors(file, content_of(archive, member, file, spool).offset, member.file_size)
        with tempfile.TemporaryDirectory() as folder:
            expanded = File(Path(archive.extract(member, folder)))
            return {name: spool.copy(tensor) for name, tensor in _tensors(expanded, 0, expanded.size).items()}


def members(file: File) -> dict[str, bytes]:
    """What a .keras file holds beside its weights: the architecture, and vocabularies as assets."""
    with open_archive(file) as archive:
        wanted = [
            member
            for member in archive.infolist()
            if member.filename in (CONFIG, METADATA)
            or re.fullmatch(rf"{ASSETS}(\w[\w.-]*/)*\w[\w.-]*", member.filename)
        ]
        limits.check_header(sum(member.file_size for member in wanted), "its config with its assets")
        return {member.filename: archive.read(member) for member in wanted}


def check_names(names: Sequence[str]) -> None:
    _require_h5py()
    if odd := [name for name in names if not _VARIABLE.fullmatch(name)]:
        raise ModelError(
            f"Keras finds weights by paths such as 'layers/dense/vars/0', and the model has {odd[0]!r:.80}; "
            "merge Keras's own files, or write .npz or .safetensors"
        )


def write_weights(path: Path, model: Model, _: dict[str, str]) -> None:
    """HDF5 sets aside the room for each tensor, and the values then go straight into it."""
    flat, offsets = flatten(model), []
    check_names(flat.names)
    import h5py

    early = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    early.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    with path.open("w+b") as stream:
        with h5py.File(stream, "w") as file:
            for name, tensor in zip(flat.names, flat.tensors, strict=True):
                dtype = native(np.empty(0, tensor.dtype)).dtype
                dataset = file.create_dataset(name, tensor.shape, dtype.str, dcpl=early, fill_time="never")
                if dtype.name == "bfloat16":
                    dataset.attrs["dtype"] = dtype.name
                offsets.append(dataset.id.get_offset() or 0)
        for offset, tensor in zip(offsets, flat.tensors, strict=True):
            stream.seek(offset)
            write_values(stream, tensor)


def no_architecture() -> ModelError:
    return ModelError(
        "a .keras file holds the architecture too, and the models have none; "
        "write a .weights.h5, or give a .keras file as the base"
    )


def write_keras(path: Path, model: Model, _: dict[str, str], others: Mapping[str, bytes] | None = None) -> None:
    """`others` are the `members`."""
    if not others:
        raise no_architecture()
    with (
        tempfile.TemporaryDirectory(prefix=".fedmeld-", dir=path.parent) as folder,
        zipfile.ZipFile(path, "w") as archive,
    ):
        write_weights(weights := Path(folder, _WEIGHTS), model, {})
        for name, content in others.items():
            archive.writestr(zipfile.ZipInfo(name), content)
        with weights.open("rb") as source, new_member(archive, _WEIGHTS) as target:
            shutil.copyfileobj(source, target)
