"""What tensors' names say: which are the same tensor under another wrapper, which form a layer, which a user means."""

import operator
import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import SupportsIndex

from fedmeld.errors import InvalidValueError, listing
from fedmeld.models.containers import SINGLE

type Patterns = Iterable[str | int]
"""Names of tensors or layers, shell patterns, or indices."""

# As DataParallel and DDP, Opacus, torch.compile, FSDP, activation checkpointing and Lightning wrap a module.
_WRAPPER = re.compile(
    r"(?<![^.])(module|_module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|_forward_module)\."
)
_POSITION = re.compile(r"(?:arr_|layer_)(\d+)")  # as np.savez and syft-flwr number a list


@lru_cache(maxsize=16)
def plain_names(names: tuple[str, ...]) -> tuple[str, ...]:
    """The names without what a wrapper or a file added to them, if they then still differ."""
    plain = tuple(m[1] if (m := _POSITION.fullmatch(name)) else _WRAPPER.sub("", name) for name in names)
    return ("0",) if names == SINGLE else plain if len(set(plain)) == len(names) else names


def renamed(given: Iterable[str], names: tuple[str, ...]) -> dict[str, str]:
    """Which of `names` each given one is, whatever wrapped either model. Those that are none are left out."""
    ours = dict(zip(plain_names(names), names, strict=True)) | dict(zip(names, names, strict=True))
    return {name: own for name in given if (own := ours.get(name) or ours.get(_WRAPPER.sub("", name)))}


def matching(names: Sequence[str], patterns: Patterns | str | int | None) -> frozenset[str]:
    """The names that the patterns pick. Each must pick at least one."""
    found: set[str] = set()
    for pattern in listed(patterns):
        if isinstance(pattern, str):
            picked = [name for name in names if _fits(name, pattern)]
            picked = picked or [name for name in names if _fits(_WRAPPER.sub("", name), pattern)]
        else:
            in_range = isinstance(pattern, SupportsIndex) and -len(names) <= operator.index(pattern) < len(names)
            picked = [names[pattern]] if in_range else []
        if not picked:
            raise InvalidValueError(f"{pattern!r} matches no tensor. The model has {listing(names)}.")
        found.update(picked)
    return frozenset(found)


def _fits(name: str, pattern: str) -> bool:
    return f"{name}.".startswith(f"{pattern}.") or fnmatchcase(name, pattern)


def listed(patterns: Patterns | str | int | None) -> tuple[str | int, ...]:
    """One pattern may stand for a list of one."""
    return () if patterns is None else (patterns,) if isinstance(patterns, (str, int)) else tuple(patterns)


def split_name(name: str) -> tuple[str, str]:
    """What comes before the last dot or slash, and what comes after it, less TensorFlow's `:0`."""
    cut = max(name.rfind("."), name.rfind("/"))
    return name[: max(cut, 0)], name[cut + 1 :].removesuffix(":0")


def layers_of(names: Sequence[str]) -> dict[str, list[int]]:
    """The tensors of each layer, in order: those whose names differ only after the last dot or slash."""
    layers: dict[str, list[int]] = {}
    for index, name in enumerate(names):
        layers.setdefault(split_name(name)[0] or name, []).append(index)
    return layers
