"""torch's files: the zip file, and the format from before 1.6. Reading one needs no torch, and runs none of it."""

import argparse
import io
import math
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedmeld.errors import FedmeldError, ModelError
from fedmeld.files.disk import File, FileTensor, Spool
from fedmeld.files.formats import pickles
from fedmeld.files.formats.archives import SIGNATURE, content_of, new_member, open_archive
from fedmeld.files.formats.limits import MOST_HEADER_BYTES, check_count, check_expansion, check_header
from fedmeld.files.formats.numpy import write_values
from fedmeld.files.formats.pickles import Record
from fedmeld.files.formats.strided import in_c_order
from fedmeld.files.formats.torch_objects import STORAGES, Saved, Unpacker, storage_of
from fedmeld.files.formats.training import Parts, split
from fedmeld.models.containers import CARRIED, Form, Model, flatten, form_of, rebuild
from fedmeld.models.tensors import Tensor, as_tensor, chunks, extent, is_torch, memory_of, read_whole, to_torch

_OLD_MAGIC = 0x1950A86A20F9469CFC6C
_BYTES = np.dtype(np.uint8)


class _Contents(NamedTuple):
    pickled: Any
    length: int
    storage: Callable[[str], FileTensor]
    """The bytes that have this key."""
    swapped: bool = False


def _read_zip(file: File, spool: Spool) -> _Contents:
    with open_archive(file) as archive:
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        if "data.pkl" not in members:
            raise ValueError("it has no data.pkl")
        notes = {name: members[name] for name in ("data.pkl", "byteorder") if name in members}
        check_header(sum(member.file_size for member in notes.values()), "its pickle")
        read = {name: archive.read(member) for name, member in notes.items()}
        storages = {
            name.removeprefix("data/"): content_of(archive, member, file, spool)
            for name, member in members.items()
            if name.startswith("data/")
        }
    if read.get("byteorder", b"little") not in (b"little", b"big"):
        raise ValueError("its byte order is unknown")
    pickled = pickles.load(io.BytesIO(read["data.pkl"]))
    return _Contents(pickled, len(read["data.pkl"]), storages.__getitem__, read.get("byteorder") == b"big")


def _read_old(file: File) -> _Contents:
    """Five pickles, the last of which lists the storages. Each then follows, after its number of values."""
    stream, references = io.BytesIO(file.bytes(0, MOST_HEADER_BYTES)), list[Record]()
    _magic, _version, _system, pickled, keys = (pickles.load(stream, references) for _ in range(5))
    itemsizes = {key: dtype_size for key, _, dtype_size in filter(None, map(storage_of, references))}
    storages, offset = {}, stream.tell()
    check_count(len(keys))
    for key in map(pickles.key_of, keys):
        size = int.from_bytes(file.bytes(offset, 8), "little") * itemsizes[key]
        storages[key], offset = FileTensor(file, offset + 8, (size,), _BYTES), offset + 8 + size
    if offset != file.size:
        raise ValueError(f"it describes {offset:,} bytes, and has {file.size:,}")
    return _Contents(pickled, stream.tell(), storages.__getitem__)


class Checkpoint:
    """A torch file, taken apart into the model and the rest."""

    def __init__(self, file: File, spool: Spool) -> None:
        if file.bytes(0, 4) == SIGNATURE:
            self._contents = _read_zip(file, spool)
        elif _OLD_MAGIC.to_bytes(10, "little") in file.bytes(0, 32):
            self._contents = _read_old(file)
        else:
            raise ValueError("it does not begin as torch.save's files do")
        self._file, self._spool, self._count, self._claimed = file, spool, 0, 0
        self._placed = cache(self._place)
        self.parts: Parts = split(Unpacker(self._contents.length).unpack(self._contents.pickled))

    def resolved(self, value: Any, name: str = "array", carried: bool = False) -> Any:
        """With real tensors: on disk, or in memory if they are `carried` beside the model. Refuses other objects."""
        self._count += not carried or isinstance(value, Saved)
        check_count(self._count)
        if isinstance(value, dict):
            if pickles.OPAQUE in value:
                raise ModelError(f"{name!r:.80} has keys that are neither names nor numbers")
            return type(value)((key, self.resolved(child, str(key), carried)) for key, child in value.items())
        if isinstance(value, list | tuple):
            return type(value)(self.resolved(child, name, carried) for child in value)
        if isinstance(value, argparse.Namespace) and carried:
            return argparse.Namespace(**self.resolved(vars(value), name, carried))
        if isinstance(value, Record | argparse.Namespace):
            kind = value.kind if isinstance(value, Record) else "Namespace"
            raise ModelError(
                f"{name!r:.80} is no tensor but {kind!r:.80}, which is unsafe to load; save `model.state_dict()`"
            )
        if not isinstance(value, Saved):
            return value
        if value.flaw:
            raise value.flaw(f"tensor {name!r:.80}")
        self._claimed += math.prod(value.shape) * value.dtype.itemsize
        check_expansion(self._claimed, self._file.size)
        try:
            placed = self._placed(value.storage, value.offset, value.shape, value.strides, value.dtype)
        except (KeyError, ValueError) as error:
            raise ModelError(f"the file is damaged: it lacks the values of tensor {name!r:.80}") from error
        tensor = FileTensor(placed.source, placed.offset, placed.shape, placed.dtype)
        return to_torch(read_whole(tensor), "cpu") if carried else tensor

    def _place(self, key: Any, skipped: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any) -> Any:
        """Once for all the names of a tied tensor, so that it stays one even if it is copied."""
        spool, inline = self._spool, isinstance(key, io.BytesIO)
        storage = spool.store_bytes([key.getvalue()]) if inline else self._contents.storage(key)
        if 0 not in shape and (skipped + extent(shape, strides)) * dtype.itemsize > storage.shape[0]:
            raise ValueError
        tensor = FileTensor(storage.source, storage.offset + skipped * dtype.itemsize, shape, dtype)
        tensor = in_c_order(tensor, strides, spool)
        if self._contents.swapped and not inline:
            return spool.store(shape, dtype, (chunk.view(f"u{dtype.itemsize}").byteswap() for chunk in chunks(tensor)))
        return tensor


def open_tensors(file: File, spool: Spool) -> Model:
    checkpoint = Checkpoint(file, spool)
    return checkpoint.resolved(checkpoint.parts.model)


def _torch() -> Any:
    try:
        import torch
    except ImportError as error:
        raise FedmeldError("Writing a torch file needs PyTorch: pip install 'fedmeld[torch]'") from error
    return torch


def savable(form: Form) -> Form:
    """Without devices, and with only the containers and keys that `torch.load` accepts."""
    if not isinstance(form, list):
        return None
    kind, keys, forms = form
    if kind == CARRIED:
        return form
    kind = "dict" if ":" in kind else kind
    keys = keys and [key if type(key) in (int, float, bool, tuple, bytes, type(None)) else str(key) for key in keys]
    return [kind, keys, list(map(savable, forms))]


class _Values:
    """A tensor to save, or as a persistent id, its storage."""

    def __init__(self, tensor: Tensor, is_storage: bool = False) -> None:
        self.tensor, self.is_storage = tensor, is_storage


class _Pickler(pickle.Pickler):
    """As `torch.save`'s, but the tensors need not be in memory."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream, protocol=2)
        self.torch, self.storages = _torch(), dict[object, tuple[str, Tensor]]()

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, _Values) and not is_torch(value):
            return NotImplemented
        tensor = value.tensor if isinstance(value, _Values) else as_tensor(value, "setting")
        shape, utils = tuple(tensor.shape), self.torch._utils
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        arguments: Any = _Values(tensor, is_storage=True), 0, shape, strides, False, OrderedDict()
        if tensor.dtype.name in STORAGES.values():
            return utils._rebuild_tensor_v2, arguments
        return utils._rebuild_tensor_v3, (*arguments, getattr(self.torch, tensor.dtype.name))

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, _Values) or not value.is_storage:
            return None
        tensor, size = value.tensor, math.prod(value.tensor.shape)
        key, _ = self.storages.setdefault(
            (memory_of(tensor), tensor.shape, tensor.dtype), (str(len(self.storages)), tensor)
        )
        for kind, dtype in STORAGES.items():
            if dtype == tensor.dtype.name:
                return "storage", getattr(self.torch, kind), key, "cpu", size
        return "storage", self.torch.UntypedStorage, key, "cpu", size * tensor.dtype.itemsize


def write(path: Path, model: Model, _: dict[str, str], wrap: Callable[[Any], Any] = lambda model: model) -> None:
    """`wrap` puts the model into a checkpoint."""
    flat = flatten(model)
    pickler = _Pickler(pickled := io.BytesIO())
    pickler.dump(wrap(rebuild(savable(form_of(flat.container)), map(_Values, flat.tensors))))  # type: ignore[arg-type]
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in {"data.pkl": pickled.getvalue(), "byteorder": b"little", "version": b"3\n"}.items():
            with new_member(archive, f"archive/{name}") as stream:
                stream.write(content)
        for key, tensor in pickler.storages.values():
            with new_member(archive, f"archive/data/{key}") as stream:
                write_values(stream, tensor)
