"""What each of a model's tensors is, which decides how it is merged. `roles_of` is the one place that says so."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedmeld.errors import InvalidValueError, listing
from fedmeld.models.adapters import about, possible_pairs
from fedmeld.models.containers import Flat, leaves_of
from fedmeld.models.masks import constants_of
from fedmeld.models.modules import kinds_of
from fedmeld.models.naming import matching
from fedmeld.models.statistics import statistics_of
from fedmeld.models.tensors import Tensor, chunks, memory_of

_NONE = frozenset[str]()


class Declared(NamedTuple):
    """The user's own word, as patterns. It overrules what would be inferred."""

    buffers: tuple[str | int, ...] = ()
    frozen: tuple[str | int, ...] = ()
    trained: tuple[str | int, ...] = ()


class Roles(NamedTuple):
    """By name. Any other tensor is trained if it is floating, and else a counter."""

    statistics: frozenset[str] = _NONE
    variances: frozenset[str] = _NONE
    """The statistics that cannot be negative."""
    frozen: frozenset[str] = _NONE
    local: frozenset[str] = _NONE
    ties: tuple[tuple[str, str], ...] = ()
    """Each further name of a tensor, with its first."""
    pairs: tuple[tuple[str, str], ...] = ()
    """The factors B and A of each LoRA product."""
    about: tuple[tuple[str, str], ...] = ()
    """What gives the tensors their meaning, by topic, such as an adapter's scaling and base model."""


def roles_of(model: Flat, declared: Declared, local: frozenset[str] = _NONE, find_masks: bool = True) -> Roles:
    """`local` are the tensors that a strategy leaves on the clients. To find masks, every value is read."""
    if len(model.names) == 1 and not any(declared) and model.container is model.tensors[0]:
        return Roles(local=local)
    buffers, frozen, trained = (matching(model.names, patterns) if patterns else _NONE for patterns in declared)
    if both := (buffers & frozen) | (buffers & trained) | (frozen & trained):
        raise InvalidValueError(f"{listing(sorted(both))} can be only one of buffers, frozen and trained.")
    (statistics, variances, _), kinds = statistics_of(model), kinds_of(model)
    statistics -= kinds.learned
    frozen |= (kinds.fixed | constants_of(model, find_masks)) - kinds.learned - statistics - trained - buffers
    statistics |= kinds.buffers
    ties = ties_of(model)
    # A tensor with two names has one role, whichever name was given it.
    local, frozen = _under_all_names(local, ties), _under_all_names(frozen, ties)
    statistics = _under_all_names((statistics - trained) | buffers, ties) - frozen - local
    apart = statistics | frozen | local
    pairs = tuple(pair for pair in possible_pairs(model) if (apart | trained).isdisjoint(pair))
    return Roles(statistics, variances & statistics, frozen - local, local, ties, pairs, about(model))


def doubtful(model: Flat, declared: Declared, roles: Roles) -> list[str]:
    """Tensors that are taken as trained, and may be variances. Whoever lists buffers is taken to have listed all."""
    if declared.buffers or model.module is not None or not (unsure := statistics_of(model).doubtful):
        return []
    unsure -= matching(model.names, declared.trained) | roles.frozen | roles.local
    return [name for name in model.names if name in unsure]


def ties_of(model: Flat) -> tuple[tuple[str, str], ...]:
    """Names for the same memory. One array of zeros or ones that fills several places is only a shortcut."""
    tensors = model.tensors
    owned = all(type(tensor) is np.ndarray and tensor.base is None for tensor in tensors)
    if len(set(map(id if owned else memory_of, tensors))) == len(tensors):
        return ()
    originals = [leaf for _, leaf in leaves_of(model.container)]
    objects = originals if len(originals) == len(tensors) else tensors
    ties, firsts = [], dict[object, int]()
    for index, tensor in enumerate(tensors):
        first = firsts.setdefault((memory_of(tensor), tensor.shape, tensor.dtype), index)
        if first != index and 0 not in tensor.shape and not (objects[first] is objects[index] and _is_uniform(tensor)):
            ties.append((model.names[index], model.names[first]))
    return tuple(ties)


def _is_uniform(tensor: Tensor) -> bool:
    first = next(chunks(tensor))[0]
    return all((values == first).all() for values in chunks(tensor))


def _under_all_names(names: frozenset[str], ties: Sequence[tuple[str, str]]) -> frozenset[str]:
    firsts = {first for name, first in ties if name in names or first in names}
    return names.union(firsts, (name for name, first in ties if first in firsts)) if firsts else names
