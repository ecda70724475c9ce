"""Recognising the constants that a state dict holds beside its weights, such as attention masks."""

import math
import re
from functools import lru_cache

import numpy as np

from fedmeld.models.containers import Flat
from fedmeld.models.tensors import Tensor, chunks, is_floating, read_range

_SUGGESTIVE = re.compile(r"(mask\w*|tri[lu]|(attn|attention)\.bias|inv_freq)$")
_BLOCKED = -1e4  # the mildest stand-in for −inf in use


def constants_of(model: Flat, read_all: bool) -> frozenset[str]:
    """Masks of −inf have any name, so they are found only if every value may be read."""
    names, tensors = model.names, model.tensors
    found = {names[k] for k in _suggestive(names) if names[k].endswith("inv_freq") or _is_causal_mask(tensors[k])}
    if read_all:
        found.update(name for name, tensor in zip(names, tensors, strict=True) if _holds_minus_infinity(tensor))
    return frozenset(found if len(found) < len(names) else ())


@lru_cache(maxsize=16)
def _suggestive(names: tuple[str, ...]) -> list[int]:
    return [index for index, name in enumerate(names) if _SUGGESTIVE.search(name)]


def _holds_minus_infinity(tensor: Tensor) -> bool:
    """Training cannot make it without NaN or +inf beside it."""
    if not is_floating(tensor.dtype) or not any(values.min() == -np.inf for values in chunks(tensor)):
        return False
    return all(values.max() < np.inf for values in chunks(tensor))


def _is_causal_mask(tensor: Tensor) -> bool:
    """A square with one value above its diagonal and another below, by its first and last rows; or the fill value."""
    size = math.prod(tensor.shape)
    if not tensor.shape:
        return is_floating(tensor.dtype) and float(read_range(tensor, 0, 1)[0]) <= _BLOCKED
    width = tensor.shape[-1]
    if width < 2 or tensor.shape[-2:] != (width, width) or not size:
        return False
    above, below = read_range(tensor, 1, width), read_range(tensor, size - width, size - 1)
    low, high = sorted((float(above[0]), float(below[0])))
    two_valued = bool((above == above[0]).all() and (below == below[0]).all())
    return two_valued and ((low, high) == (0, 1) or (low <= _BLOCKED and high == 0))
