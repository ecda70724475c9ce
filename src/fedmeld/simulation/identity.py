"""Settings as JSON that changes whenever their meaning does: data by its content, users' code by its source."""

import hashlib
import inspect
import os
import pickle
import types
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from fedmeld.data.source import Source
from fedmeld.models.tensors import is_torch
from fedmeld.round.update import Update
from fedmeld.simulation.models.choice import resolved
from fedmeld.simulation.partitions import Partition
from fedmeld.simulation.setup import Setup
from fedmeld.specs.base import Spec
from fedmeld.strategy import Strategy

_MOST_DEPTH = 8
_FORMAT_1_MODULES: dict[object, str] = {
    Source: "fedmeld.simulation.data.source",
    Partition: "fedmeld.simulation.data.partitions",
    Update: "fedmeld.server.messages",
}
"""Stored digests name these classes by these modules, wherever they are now."""


def identities(setup: Setup) -> dict[str, Any]:
    """Those settings that say how to read the data count through the data that was read."""
    settings = dict(setup) | {"model": resolved(setup.model)}
    return {
        name: identity(value)
        for name, value in settings.items()
        if name not in ("test", "label", "client", "ignore", "categories")
    }


def identity(value: Any) -> Any:
    """Plain values stand for themselves. Anything else is its name and a digest."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple):
        return list(map(identity, value))
    if isinstance(value, Strategy):
        return ", ".join(map(identity, value.steps))
    if isinstance(value, Spec) and _is_ours(type(value)):
        return value.text(defaults=True)
    hasher = hashlib.blake2b(digest_size=8)
    _feed(hasher, value, {}, 0)
    name = value if isinstance(value, Spec) else getattr(value, "__name__", type(value).__name__)
    return f"{name} #{hasher.hexdigest()}"


def _is_ours(value: Any) -> bool:
    return (
        str(value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", "")).partition(".")[0]
        == "fedmeld"
    )


def is_installed(value: Any) -> bool:
    """Code of a library counts by its name. The user's own counts by what it says."""
    module = inspect.getmodule(value)
    path = getattr(module, "__file__", None)
    if _is_ours(value) or path is None:
        return _is_ours(value) or getattr(module, "__name__", "__main__") != "__main__"
    return "-packages" in path or path.startswith(os.path.dirname(os.__file__))  # noqa: PTH120


def _feed(hasher: Any, value: Any, seen: dict[int, Any], depth: int) -> None:
    if isinstance(value, np.ndarray) or is_torch(value):
        array = np.asarray(value.detach().cpu().double() if is_torch(value) else value)
        hasher.update(f"{array.shape}{array.dtype}".encode())
        hasher.update(repr(array.tolist()).encode() if array.dtype == object else np.ascontiguousarray(array).data)
    elif value is None or isinstance(value, bool | int | float | complex | str | bytes | np.generic | os.PathLike):
        hasher.update(repr(value).encode())
    elif id(value) not in seen and depth < _MOST_DEPTH:
        seen[id(value)] = value
        for part in _parts(value):
            _feed(hasher, part, seen, depth + isinstance(value, types.FunctionType | type))


def _parts(value: Any) -> list[Any]:
    """What an object's behaviour depends on. A notebook's cells have no source file, so code counts as compiled."""
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, types.FunctionType | type) and is_installed(value):
        return [_FORMAT_1_MODULES.get(value, value.__module__), value.__qualname__]
    if isinstance(value, types.FunctionType):
        used = {name: value.__globals__[name] for name in _names(value.__code__) if name in value.__globals__}
        cells = []
        for cell in value.__closure__ or ():
            with suppress(ValueError):
                cells.append(cell.cell_contents)
        return [value.__code__, value.__defaults__, value.__kwdefaults__, cells, used]
    if isinstance(value, type):
        own = {
            name: member
            for name, member in vars(value).items()
            if not name.startswith(("__", "_abc", "model_config", "model_post_init"))
        }
        return [value.__name__, value.__bases__, own, [vars(value).get(name) for name in ("__init__", "__call__")]]
    if isinstance(value, staticmethod | classmethod | types.MethodType):
        return [value.__func__, getattr(value, "__self__", None)]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.ModuleType):
        own = {name: member for name, member in vars(value).items() if not name.startswith("__")}
        return [value.__name__] if is_installed(value) else [own]
    if isinstance(value, Source | Spec) or is_torch(value, "Module") or not is_installed(type(value)):
        return [type(value), getattr(value, "__dict__", None)]
    if hasattr(value, "__wrapped__"):  # by a cache or a compiler
        return [value.__wrapped__]
    with suppress(Exception):  # whatever cannot be pickled counts by its type
        return [pickle.dumps(value)]
    return [type(value)]


def _names(code: types.CodeType) -> list[str]:
    inner = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return [*code.co_names, *(name for constant in inner for name in _names(constant))]
