"""torch's files. Only `torch.load(weights_only=True)` ever reads their pickle."""

import io
import math
import pickle
import tempfile
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Mapping
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from fedmeld.errors import FedmeldError, ModelError
from fedmeld.files.disk import File, FileTensor, Spool
from fedmeld.files.formats.archives import new_member, open_archive, place_of
from fedmeld.files.formats.limits import check_count, check_expansion, check_header, checked_shape
from fedmeld.files.formats.numpy import write_values
from fedmeld.files.formats.strided import extent, in_c_order
from fedmeld.models.budget import budget, size_text
from fedmeld.models.containers import Model, flatten, form_of, rebuild
from fedmeld.models.quantised import refusal
from fedmeld.models.tensors import Tensor, as_tensor, is_torch

# Where training scripts and Lightning keep the model, beside the epoch and the optimiser.
_CHECKPOINT_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "net")
_OLD_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
_UNSAFE = "it is damaged, or holds Python objects that are unsafe to load; save `model.state_dict()`"


def _torch() -> Any:
    try:
        import torch
    except ImportError as error:
        raise FedmeldError("torch files need PyTorch: pip install torch") from error
    return torch


def _check_pickle(content: bytes) -> None:
    if b"\n_rebuild_qtensor\n" in content:
        raise refusal("it holds torch's quantised tensors")
    if b"\nbytearray\n" in content:  # torch allows it, at any size
        raise ModelError(_UNSAFE)


def _load(file: File, device: str) -> Any:
    try:
        with file.opened() as raw, warnings.catch_warnings(action="ignore"):
            content = _torch().load(io.BufferedReader(raw), map_location=device, weights_only=True)
    except NotImplementedError as error:  # torch checks a sparse tensor's indices, which the meta device lacks
        raise _NotInPlaceError from error
    except pickle.UnpicklingError as error:
        raise ModelError(_UNSAFE) from error
    return _without_training_state(content) if isinstance(content, Mapping) else content


def _without_training_state(content: Mapping[Any, Any]) -> Any:
    """A checkpoint's model. State dicts beside it, such as a head's, stay with it under their keys."""
    named = [key for key in _CHECKPOINT_KEYS if isinstance(content.get(key), Mapping)]
    if not named:
        return content
    models = {key: value for key, value in content.items() if key in named or _is_state_dict(value)}
    return models if len(models) > 1 else content[named[0]]


def _is_state_dict(value: Any) -> bool:
    """Scalars alone are metrics, and integers alone the states of random generators."""
    tensors = list(value.values()) if isinstance(value, Mapping) else []
    return all(map(is_torch, tensors)) and any(tensor.ndim and tensor.is_floating_point() for tensor in tensors)


def _converted(content: Any, file: File, convert: Callable[[str, Any], Tensor]) -> Model:
    """The content with each tensor converted. A pickle may refer to one list or tensor any number of times."""
    visits, claimed = count(1), 0

    def visit(name: str, value: Any) -> Any:
        nonlocal claimed
        check_count(next(visits))
        if isinstance(value, Mapping):
            if not all(isinstance(key, str | int) for key in value):
                raise ModelError(_UNSAFE)
            kind = OrderedDict if isinstance(value, OrderedDict) else dict
            return kind((key, visit(str(key), child)) for key, child in value.items())
        if isinstance(value, list | tuple):
            children = [visit(name, child) for child in value]
            return children if isinstance(value, list) else tuple(children)
        if isinstance(value, int | float):
            return value
        if not is_torch(value):
            raise ModelError(f"{name!r:.80} is a {type(value).__name__}, not a tensor; save `model.state_dict()`")
        if value.layout is not _torch().strided:
            raise ModelError(f"tensor {name!r:.80} is not a dense array of numbers")
        if value.is_floating_point() and value.element_size() == 1:
            raise refusal(f"tensor {name!r:.80} is {value.dtype}")
        claimed += math.prod(checked_shape(name, tuple(value.shape))) * value.element_size()
        check_expansion(claimed, file.size)
        return convert(name, value)

    return visit("array", content)


class _NotInPlaceError(Exception):
    pass


def open_tensors(file: File, spool: Spool) -> Model:
    if file.bytes(0, 4) != b"PK\x03\x04":
        if _OLD_MAGIC in file.bytes(0, 32):
            raise ModelError(
                "it is in torch's format from before 1.6, which torch no longer loads safely; save it again"
            )
        raise ValueError("it is no zip file")
    with open_archive(file) as archive:
        members = archive.infolist()
        notes = [member for member in members if not member.filename.partition("/")[2].startswith("data/")]
        check_header(sum(member.file_size for member in notes), "its pickle")
        contents = [archive.read(member) for member in notes]
    for content in contents:
        _check_pickle(content)
    room = {place_of(member, file): member.file_size for member in members}

    def in_place(name: str, tensor: Any) -> Tensor:
        plain = tensor.layout is _torch().strided and not tensor.is_neg()
        place = getattr(tensor.untyped_storage(), "_checkpoint_offset", -1) if plain else -1
        if place not in room:
            raise _NotInPlaceError
        dtype, skipped = as_tensor(_torch().empty(0, dtype=tensor.dtype), name).dtype, tensor.storage_offset()
        if (skipped + extent(tensor.shape, tensor.stride())) * dtype.itemsize > room[place]:
            raise ValueError(f"{name!r:.60} is larger than its storage")
        start = FileTensor(file, place + skipped * dtype.itemsize, tuple(tensor.shape), dtype)
        return in_c_order(start, tensor.stride(), spool)

    try:
        if None in room or b"big" in contents:  # compressed, or of the other byte order
            raise _NotInPlaceError
        return _converted(_load(file, "meta"), file, in_place)
    except _NotInPlaceError:
        return _open_whole(file, spool, sum(member.file_size for member in members))


def _open_whole(file: File, spool: Spool, size: int) -> Model:
    """For a file whose tensors torch cannot locate, such as a compressed one."""
    if size > budget.get():
        raise ModelError(
            f"torch can load this file only whole, and {size_text(size)} is over the memory budget; "
            "raise that, or save it as safetensors"
        )
    return _converted(_load(file, "cpu"), file, lambda name, tensor: spool.copy(as_tensor(tensor, name)))


def write(path: Path, model: Model, _: dict[str, str]) -> None:
    """torch saves the structure around blank tensors, and each blank is then replaced as the zip file is copied."""
    torch, flat = _torch(), flatten(model)
    blanks = [np.empty(tensor.shape, tensor.dtype) for tensor in flat.tensors]  # untouched, so they take no memory
    with tempfile.TemporaryDirectory() as folder:
        skeleton = Path(folder, "archive.pt")
        with torch.serialization.skip_data():
            torch.save(rebuild(form_of(flat.container), blanks, device="cpu"), skeleton)
        with zipfile.ZipFile(skeleton) as source, zipfile.ZipFile(path, "w") as archive:
            for name in source.namelist():
                if name.endswith("/.format_version"):  # it promises the offsets of torch's own zip writer
                    continue
                with new_member(archive, name) as stream:
                    if name.startswith("archive/data/"):  # storages are numbered in order of appearance
                        write_values(stream, flat.tensors[int(name.rpartition("/")[2])])
                    else:
                        stream.write(source.read(name))
