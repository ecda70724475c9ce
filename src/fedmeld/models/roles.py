"""Which floating tensors are statistics (buffers) rather than trained."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from fedmeld.errors import InvalidValueError, listing

_USUAL_BUFFER = re.compile(r"(running_mean|running_var|moving_mean|moving_variance)(:0)?$|(^|[./])batch_stats[./]")
_POSITION = re.compile(r"(?:arr_|layer_)?(\d+)")


def matching(names: Sequence[str], patterns: Iterable[str | int]) -> frozenset[str]:
    """The names that the user's shell patterns or indices pick. Each must pick at least one."""
    found: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if isinstance(pattern, int):
            picked = [names[pattern]] if -len(names) <= pattern < len(names) else []
        else:
            picked = [name for name in names if name == pattern or fnmatchcase(name, pattern)]
        if not picked:
            raise InvalidValueError(f"{pattern!r} matches no tensor. The model has {listing(names)}.")
        found.update(picked)
    return frozenset(found)


def usual_buffers(names: Sequence[str], shapes: Sequence[tuple[int, ...]], floating: Sequence[bool]) -> set[str]:
    """BatchNorm statistics, by name or, in an unnamed list, as the two vectors before a counter."""
    buffers = set(filter(_USUAL_BUFFER.search, names))
    positions = [int(match[1]) for match in map(_POSITION.fullmatch, names) if match]
    if len(positions) == len(names):
        order = sorted(range(len(names)), key=positions.__getitem__)
        for mean, variance, counter in zip(order, order[1:], order[2:], strict=False):
            vectors = len(shapes[mean]) == 1 and shapes[mean] == shapes[variance]
            if vectors and floating[mean] and floating[variance] and not floating[counter] and not shapes[counter]:
                buffers.update((names[mean], names[variance]))
    return buffers
