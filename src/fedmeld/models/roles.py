"""Finding tensors by pattern, by layer, and by being statistics (buffers) rather than trained."""

import operator
import re
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import SupportsIndex

from fedmeld.errors import InvalidValueError, listing

Shapes = Sequence[tuple[int, ...]]

_USUAL_BUFFER = re.compile(r"(running_mean|running_var|moving_mean|moving_variance)(:0)?$|(^|[./])batch_stats[./]")
_NORM_TENSOR = re.compile(r"[./](weight|scale|gamma|running_mean|moving_mean|mean)(:0)?$")
_POSITION = re.compile(r"(?:arr_|layer_)?(\d+)")


def matching(names: Sequence[str], patterns: Iterable[str | int]) -> frozenset[str]:
    """The names that the user's names, layers, shell patterns or indices pick. Each must pick at least one."""
    found: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if isinstance(pattern, str):
            picked = [name for name in names if f"{name}.".startswith(f"{pattern}.") or fnmatchcase(name, pattern)]
        else:
            in_range = isinstance(pattern, SupportsIndex) and -len(names) <= operator.index(pattern) < len(names)
            picked = [names[pattern]] if in_range else []
        if not picked:
            raise InvalidValueError(f"{pattern!r} matches no tensor. The model has {listing(names)}.")
        found.update(picked)
    return frozenset(found)


def layers_of(names: Sequence[str]) -> list[list[int]]:
    """The tensors of each layer, in order: those whose names differ only after the last dot or slash."""
    layers: dict[str, list[int]] = {}
    for index, name in enumerate(names):
        layers.setdefault(name[: max(name.rfind("."), name.rfind("/")) + 1] or name, []).append(index)
    return list(layers.values())


def norm_layers(names: Sequence[str], shapes: Shapes, floating: Sequence[bool]) -> set[str]:
    """The tensors of layers that hold only vectors, and in an unnamed list those of BatchNorm."""
    found = {index for layer in layers_of(names) if _only_vectors(layer, names, shapes) for index in layer}
    for *scale_and_shift, mean, variance, counter in _unnamed_batch_norms(names, shapes, floating):
        found.update((mean, variance, counter))
        if [shapes[index] for index in scale_and_shift] == [shapes[mean]] * 2:
            found.update(scale_and_shift)
    return {names[index] for index in found}


def _only_vectors(layer: Sequence[int], names: Sequence[str], shapes: Shapes) -> bool:
    return all(len(shapes[index]) <= 1 for index in layer) and any(_NORM_TENSOR.search(names[k]) for k in layer)


def usual_buffers(names: Sequence[str], shapes: Shapes, floating: Sequence[bool]) -> set[str]:
    """BatchNorm statistics, by name or, in an unnamed list, as the two vectors before a counter."""
    unnamed = {names[index] for layer in _unnamed_batch_norms(names, shapes, floating) for index in layer[-3:-1]}
    return unnamed.union(filter(_USUAL_BUFFER.search, names))


def _unnamed_batch_norms(names: Sequence[str], shapes: Shapes, floating: Sequence[bool]) -> Iterator[list[int]]:
    """Each run of two vectors and a counter, after up to two tensors that come before it."""
    positions = [int(match[1]) for match in map(_POSITION.fullmatch, names) if match]
    order = sorted(range(len(names)), key=positions.__getitem__) if len(positions) == len(names) else []
    for place, (mean, variance, counter) in enumerate(zip(order, order[1:], order[2:], strict=False)):
        vectors = len(shapes[mean]) == 1 and shapes[mean] == shapes[variance]
        if vectors and floating[mean] and floating[variance] and not floating[counter] and not shapes[counter]:
            yield order[max(place - 2, 0) : place + 3]
