"""Finding the updates that must not enter a round, and saying why."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fedmeld import kernels
from fedmeld.cohort.geometry import LARGEST_SQUARED_NORM
from fedmeld.cohort.matrix import Point, spans
from fedmeld.cohort.passes import squared_norms
from fedmeld.cohort.stored import Stored
from fedmeld.errors import InvalidValueError, ModelError, StrategyError
from fedmeld.models.containers import SINGLE, Flat
from fedmeld.models.layout import Layout, Part
from fedmeld.models.tensors import Array, Tensor, memory_of, read_range
from fedmeld.steps.base import Work
from fedmeld.strategy import Strategy


class Entry(NamedTuple):
    """An update that fits the layout."""

    name: str
    tensors: list[Tensor]
    weight: float
    work: Work | None = None


def stored(part: Part, models: Sequence[Sequence[Tensor]]) -> Stored:
    """The matrix of one part of these models."""
    whole = part.indices == list(range(len(models[0]))) if models else True
    return Stored(models if whole else [part.pick(model) for model in models], part.starts, part.precision)


def checked_weight(weight: Any) -> float:
    try:
        value = math.nan if isinstance(weight, (str, bytes)) else float(weight)
    except (TypeError, ValueError, OverflowError):
        value = math.nan
    if not 0 <= value < math.inf:
        raise InvalidValueError(f"its weight must be a finite number, zero or more, not {weight!r:.40}")
    return value


def checked_seed(seed: Any) -> int:
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise InvalidValueError(f"seed must be a whole number, zero or more, not {seed!r}.")
    return int(seed)


def check_private_layout(strategy: Strategy, layout: Layout) -> None:
    if strategy.privacy and layout.buffers.size and not strategy.privacy.freeze_buffers:
        raise StrategyError(
            f"Statistics such as {layout.names[layout.buffers.indices[0]]!r} would be released without noise. "
            "Use GroupNorm instead of BatchNorm, leave them on the clients with personal('norm'), "
            "or keep the server's values with private_mean(freeze_buffers=True)."
        )


def screen(
    layout: Layout, models: Sequence[Sequence[Tensor]], trained: Stored | None, base: Point | None
) -> tuple[Array, dict[int, str]]:
    """The squared norms of the deltas, and why each row that cannot be used cannot.

    Without the matrix of their `trained` tensors, only the buffers are read.
    """
    squares = squared_norms(trained, base) if trained else np.zeros(len(models))
    usable = squares <= LARGEST_SQUARED_NORM
    if layout.buffers.size:
        usable &= squared_norms(stored(layout.buffers, models), None) <= LARGEST_SQUARED_NORM
    return squares, {row: _flaw(layout, models[row]) for row in np.flatnonzero(~usable).tolist()}


def check_finite(layout: Layout, tensors: Sequence[Tensor], role: str) -> None:
    if flaws := screen(layout, [tensors], stored(layout.trained, [tensors]), None)[1]:
        raise ModelError(f"{role}: {flaws[0]}.")


def _flaw(layout: Layout, tensors: Sequence[Tensor]) -> str:
    for name, tensor in zip(layout.names, tensors, strict=True):
        for span in spans(0, math.prod(tensor.shape), 1 << 20):
            if not np.isfinite(read_range(tensor, *span)).all():
                return f"tensor {name!r} holds NaN or infinity"
    return "its values are so large that its squared norm overflows"


def _begin_apart(tensors: Sequence[Any]) -> bool:
    """Whether these are arrays that hold values at different addresses. A quick test for many."""
    if set(map(type, tensors)) != {np.ndarray} or not all(tensor.size for tensor in tensors):
        return not tensors
    addresses = np.fromiter(map(id, tensors), np.int64, len(tensors))
    kernels.replace_ids_by_addresses(addresses)
    return len(set(addresses.tolist())) == len(tensors)


def check_distinct_memory(names: Sequence[str], flats: Sequence[Flat]) -> None:
    """Distinct containers over the same memory are one network, whose older states are lost."""
    if _begin_apart([flat.tensors[0] for flat in flats if flat.names != SINGLE]):
        return
    groups: dict[object, list[int]] = {}
    for position, flat in enumerate(flats):
        if flat.names != SINGLE:
            first = next((tensor for tensor in flat.tensors if 0 not in tensor.shape), None)
            if first is not None:
                groups.setdefault(memory_of(first), []).append(position)
    for group in groups.values():
        owners: dict[object, int] = {}
        for position in group if len(group) > 1 else ():
            tensors = flats[position].tensors
            owner = owners.setdefault(tuple(memory_of(t) for t in tensors if 0 not in t.shape), position)
            if flats[owner].source is not flats[position].source:
                raise ModelError(
                    f"Models {names[owner]!r} and {names[position]!r} share all their memory, as state_dict() of one "
                    "network does. Clone each when you take it: {k: v.clone() for k, v in net.state_dict().items()}."
                )
