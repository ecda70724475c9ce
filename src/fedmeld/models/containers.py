"""Taking a model of any container apart into named tensors, and putting a result together alike."""

import copy
import sys
from collections import Counter, OrderedDict, namedtuple
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache, reduce
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from fedmeld.errors import ModelError
from fedmeld.models.tensors import Array, Remote, Tensor, as_tensor, as_tensors, is_torch, to_torch

type Model = Any
"""An array, a list or (nested) dict of arrays, a torch, Keras or NNX module, or the path of a model file."""

type Form = Any
"""A container without its numbers, as JSON: None for an ndarray, the device of a torch tensor, `[kind, keys, forms]`
for a container, or `[CARRIED, None, value]` for what is not a tensor. A named tuple's kind is `module:class`, and a
JAX random key is a container of its bits, under the name of its generator."""

SINGLE = ("array",)
"""The names in a model that is one bare array."""
CARRIED = "carried"
EXTRA_STATE = "_extra_state"
"""What a torch module calls whatever else it saves."""

_RANDOM_KEY = "jax.random:key"
_MOST_DEPTH = 32
_NUMBERS = frozenset({float, int, bool})


class Flat(NamedTuple):
    """A model's tensors, named by their dotted paths in its container."""

    names: tuple[str, ...]
    tensors: list[Tensor]
    container: Any
    source: object = None
    """What the user gave: the container itself, a module or a path."""
    module: Any = None
    """The torch module or Keras model, if it came as one. It knows what each tensor is."""
    about: tuple[tuple[str, str], ...] = ()
    """What its files say of it that other models must agree with, such as an adapter's base model."""


class _Class(str):
    """A named tuple's kind, which holds its class until the form is saved."""

    kind: Any


def flatten(model: Model) -> Flat:
    """Take a model in memory apart, copying no tensor."""
    if type(model) is np.ndarray:
        return Flat(SINGLE, [model], model)
    if type(model) is list and set(map(type, model)) == {np.ndarray}:  # Flower's form, which comes by the thousand
        return Flat(positions(len(model)), model.copy(), model, model)
    if isinstance(model, Flat):
        return model
    if is_torch(model, "Module"):
        return flatten(model.state_dict())._replace(source=model, module=model)
    if type(model) is not dict:
        if is_keras(model):
            return flatten(model.get_weights())._replace(source=model, module=model)
        if (nnx := sys.modules.get("flax.nnx")) and isinstance(model, nnx.Module):
            return flatten(nnx.state(model))._replace(source=model)
    if not _is_container(model):
        return Flat(SINGLE, [as_tensor(model, *SINGLE)], model)
    names, leaves = _children(model)
    if not all(issubclass(kind, np.ndarray) or kind.__name__ == "Tensor" for kind in set(map(type, leaves))):
        found = list(leaves_of(model))
        names = tuple(name for name, _ in found)
        leaves = [sys.modules["jax"].random.key_data(leaf[...]) if _is_random_key(leaf) else leaf for _, leaf in found]
    if not leaves:
        raise ModelError("it holds no tensor")
    if isinstance(model, Mapping) and len(set(names)) < len(names):
        raise ModelError(f"two tensors are both called {Counter(names).most_common(1)[0][0]!r}")
    return Flat(names, as_tensors(leaves, names), model, model)


def is_keras(value: object) -> bool:
    """Whether it is a Keras model or layer. Never imports Keras."""
    return isinstance(value, getattr(sys.modules.get("keras"), "Layer", ()))


def _is_random_key(value: Any) -> bool:
    return type(getattr(value, "dtype", None)).__name__ == "KeyTy"


def leaves_of(container: Any) -> Iterator[tuple[str, Any]]:
    """The tensors of a `Flat.container` by name, as the objects that it holds."""
    return _leaves(container, "", 0, by_field=True) if _is_container(container) else iter(())


def names_by_place(model: Flat) -> tuple[str, ...]:
    """What its tensors would be called if its named tuples were plain ones."""
    if not _is_container(model.container):
        return model.names
    return tuple(name for name, _ in _leaves(model.container, "", 0, by_field=False))


def _is_container(value: Any, depth: int = 0) -> bool:
    """A list of plain numbers, however nested, is one array unless it is ragged."""
    if depth > _MOST_DEPTH:
        raise ModelError(f"it is nested more than {_MOST_DEPTH} deep")
    if not isinstance(value, list | tuple):
        return isinstance(value, Mapping)
    if hasattr(value, "_fields"):
        return True
    if _NUMBERS.issuperset(map(type, value)):
        return not value and not depth
    if any(_is_array(item) or _is_container(item, depth + 1) for item in value):
        return True
    return len(set(map(np.shape, value))) > 1


def _is_array(value: Any) -> bool:
    """Of any framework. NumPy's scalars are plain numbers."""
    return isinstance(value, Remote) or (hasattr(value, "shape") and not isinstance(value, np.generic))


def _holds_array(value: Any, depth: int = 0) -> bool:
    inside = _children(value)[1] if isinstance(value, Mapping | list | tuple) and depth <= _MOST_DEPTH else ()
    return _is_array(value) or any(_holds_array(child, depth + 1) for child in inside)


def _is_carried(path: str, value: Any) -> bool:
    """Whether it is no tensor: text, None, another object, or all but the arrays of a torch module's extra state."""
    if EXTRA_STATE in path:
        return not _holds_array(value)
    if isinstance(value, list | tuple):
        return bool(value) and all(isinstance(item, str | bytes | None) for item in value)
    numbers = isinstance(value, Number | np.generic | Iterable) or _is_array(value)
    return isinstance(value, str | bytes | set) or not numbers


@lru_cache(maxsize=16)
def positions(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


def _children(container: Any, by_field: bool = True) -> tuple[tuple[str, ...], list[Any]]:
    if isinstance(container, Mapping):
        return tuple(map(str, container)), list(container.values())
    return (by_field and getattr(container, "_fields", None)) or positions(len(container)), list(container)


def _leaves(container: Any, prefix: str, depth: int, by_field: bool) -> Iterator[tuple[str, Any]]:
    for name, child in zip(*_children(container, by_field), strict=True):
        if _is_carried(prefix + name, child):
            continue
        if _is_container(child, depth + 1):
            yield from _leaves(child, f"{prefix}{name}.", depth + 1, by_field)
        else:
            yield prefix + name, child


def carried(container: Any, prefix: str = "") -> Iterator[str]:
    """The names of what a `Flat.container` holds beside its tensors."""
    for name, child in zip(*_children(container), strict=True) if _is_container(container) else ():
        yield from [prefix + name] if _is_carried(prefix + name, child) else carried(child, f"{prefix}{name}.")


def form_of(value: Any, depth: int = 0, prefix: str = "") -> Form:
    """The form of a `Flat.container`."""
    if type(value) is np.ndarray:
        return None
    if is_torch(value):
        return str(value.device)
    if _is_random_key(value):
        return [_RANDOM_KEY, [str(sys.modules["jax"].random.key_impl(value[...]))], [None]]
    if not _is_container(value, depth):
        return None
    forms = [
        None if type(child) is np.ndarray
        else _carried_form(child) if _is_carried(prefix + name, child)
        else form_of(child, depth + 1, f"{prefix}{name}.")
        for name, child in zip(*_children(value), strict=True)
    ]  # fmt: skip
    if isinstance(value, Mapping):
        return ["OrderedDict" if isinstance(value, OrderedDict) else "dict", list(value), forms]
    if not hasattr(value, "_fields"):
        return ["list" if isinstance(value, list) else "tuple", None, forms]
    kind = _Class(f"{type(value).__module__}:{type(value).__qualname__}")
    kind.kind = type(value)
    return [kind, list(value._fields), forms]


def _carried_form(value: Any, depth: int = 0) -> Form:
    """Taken apart, since JSON would turn its tuples into lists and its keys into text."""
    if type(value) not in (dict, list, tuple) or depth > _MOST_DEPTH:
        return [CARRIED, None, copy.deepcopy(value)]
    forms = [_carried_form(child, depth + 1) for child in _children(value)[1]]
    return [type(value).__name__, list(value) if type(value) is dict else None, forms]


def rebuild(form: Form, arrays: Iterable[Array], device: str | None = None) -> Model:
    """Put arrays, in the order of `flatten`, into that form, or all as torch tensors on `device`."""
    remaining = iter(arrays)
    if not isinstance(form, list):
        return to_torch(next(remaining), device or form) if device or form else next(remaining)
    kind, keys, forms = form
    if kind == CARRIED:
        return copy.deepcopy(forms)
    children = [rebuild(child, remaining, device) for child in forms]
    if kind == _RANDOM_KEY:
        return _random_key(children[0], keys[0])
    if keys is None:
        return children if kind == "list" else tuple(children)
    if kind in ("dict", "OrderedDict"):
        return (dict if kind == "dict" else OrderedDict)(zip(keys, children, strict=True))
    return (kind.kind if isinstance(kind, _Class) else _named_tuple(kind, tuple(keys)))._make(children)


def _random_key(bits: Any, generator: str) -> Any:
    """Only the bits, where JAX is not loaded or they are on their way to a file."""
    if not (jax := sys.modules.get("jax")) or type(bits) is not np.ndarray:
        return bits
    return jax.random.wrap_key_data(bits, impl=generator) if bits.size else jax.random.key(0, impl=generator)


def _named_tuple(path: str, fields: tuple[str, ...]) -> Any:
    """The saved class if its module is loaded, and else one with the same fields. A file never causes an import."""
    module, _, name = path.partition(":")
    found = reduce(
        lambda owner, part: getattr(owner, "__dict__", {}).get(part), name.split("."), sys.modules.get(module)
    )
    is_it = isinstance(found, type) and issubclass(found, tuple) and getattr(found, "_fields", None) == fields
    return found if is_it else namedtuple("Fields", fields, rename=True)
