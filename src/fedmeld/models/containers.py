"""Taking a model of any container apart into named tensors, and putting a result together alike."""

import os
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from fedmeld.errors import ModelError
from fedmeld.models.tensors import Array, Remote, Tensor, as_tensor, as_tensors, is_torch, to_torch

type Model = Any
"""An array, a list or (nested) dict of arrays, a torch module, or the path of a model file."""

type Form = Any
"""A container without its numbers, as JSON: None for an ndarray, the device of a torch tensor, or
`[kind, keys, forms]`."""

SINGLE = ("array",)
"""The names in a model that is one bare array."""

_MOST_DEPTH = 32
_NUMBERS = frozenset({float, int, bool})


class Flat(NamedTuple):
    """A model's tensors, named by their dotted paths in its container."""

    names: tuple[str, ...]
    tensors: list[Tensor]
    container: Any
    source: object = None
    """What the user gave: the container itself, a module or a path."""
    buffers: frozenset[str] = frozenset()
    """The names that a torch module declares to be buffers."""


def flatten(model: Model) -> Flat:
    """Take a model apart, copying no tensor."""
    if type(model) is np.ndarray:
        return Flat(SINGLE, [model], model)
    if type(model) is list and set(map(type, model)) == {np.ndarray}:  # Flower's form, which comes by the thousand
        return Flat(positions(len(model)), model.copy(), model, model)
    if isinstance(model, Flat):
        return model
    if isinstance(model, str | os.PathLike):
        from fedmeld.models.files import read_model

        return flatten(read_model(model))._replace(source=model)
    if is_torch(model, "Module"):
        buffers = frozenset(name for name, _ in model.named_buffers(remove_duplicate=False))
        return flatten(model.state_dict())._replace(source=model, buffers=buffers)
    if not _is_container(model):
        return Flat(SINGLE, [as_tensor(model, *SINGLE)], model)
    names, leaves = _children(model)
    if not all(issubclass(kind, np.ndarray) or kind.__name__ == "Tensor" for kind in set(map(type, leaves))):
        found = list(_leaves(model, "", 0))
        names, leaves = tuple(name for name, _ in found), [leaf for _, leaf in found]
    if not leaves:
        raise ModelError("it holds no tensor")
    if isinstance(model, Mapping) and len(set(names)) < len(names):
        raise ModelError(f"two tensors are both called {Counter(names).most_common(1)[0][0]!r}")
    return Flat(names, as_tensors(leaves, names), model, model)


def _is_container(value: Any, depth: int = 0) -> bool:
    """A list of plain numbers, however nested, is one array unless it is ragged."""
    if depth > _MOST_DEPTH:
        raise ModelError(f"it is nested more than {_MOST_DEPTH} deep")
    if not isinstance(value, list | tuple):
        return isinstance(value, Mapping)
    if _NUMBERS.issuperset(map(type, value)):
        return not value and not depth
    if any(isinstance(item, np.ndarray | Remote) or is_torch(item) or _is_container(item, depth + 1) for item in value):
        return True
    return len(set(map(np.shape, value))) > 1


@lru_cache(maxsize=16)
def positions(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


def _children(container: Any) -> tuple[tuple[str, ...], list[Any]]:
    if isinstance(container, Mapping):
        return tuple(map(str, container)), list(container.values())
    return positions(len(container)), list(container)


def _leaves(container: Any, prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    for name, child in zip(*_children(container), strict=True):
        if _is_container(child, depth + 1):
            yield from _leaves(child, f"{prefix}{name}.", depth + 1)
        else:
            yield prefix + name, child


def form_of(value: Any, depth: int = 0) -> Form:
    """The form of a `Flat.container`."""
    if type(value) is np.ndarray:
        return None
    if is_torch(value):
        return str(value.device)
    if not _is_container(value, depth):
        return None
    if isinstance(value, Mapping):
        kind = "OrderedDict" if isinstance(value, OrderedDict) else "dict"
        return [kind, list(value), [form_of(child, depth + 1) for child in value.values()]]
    return ["list" if isinstance(value, list) else "tuple", None, [form_of(child, depth + 1) for child in value]]


def rebuild(form: Form, arrays: Iterable[Array], device: str | None = None) -> Model:
    """Put arrays, in the order of `flatten`, into that form, or all as torch tensors on `device`."""
    remaining = iter(arrays)
    if not isinstance(form, list):
        return to_torch(next(remaining), device or form) if device or form else next(remaining)
    kind, keys, forms = form
    children = [rebuild(child, remaining, device) for child in forms]
    if keys is None:
        return children if kind == "list" else tuple(children)
    return (dict if kind == "dict" else OrderedDict)(zip(keys, children, strict=True))
