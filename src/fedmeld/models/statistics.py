"""Recognising running statistics, such as BatchNorm's."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache

from fedmeld.models.containers import Flat
from fedmeld.models.naming import plain_names
from fedmeld.models.tensors import Tensor, is_floating

_STATISTIC = re.compile(r"(running_mean|running_var|moving_mean|moving_variance)(:0)?$|(^|[./])batch_stats[./]")
_VARIANCE = re.compile(r"(^|[./_])var(iance)?(:0)?$")


def statistics_of(model: Flat) -> tuple[frozenset[str], frozenset[str]]:
    """The names of the statistics, and of the variances among them."""
    statistics, variances = _by_name(model.names)
    if model.module is not None:
        statistics = statistics.union(name for name, _ in model.module.named_buffers(remove_duplicate=False))
    for *_, mean, variance, _ in unnamed_batch_norms(model.names, model.tensors):
        statistics, variances = (
            statistics | {model.names[mean], model.names[variance]},
            variances | {model.names[variance]},
        )
    return statistics, variances


@lru_cache(maxsize=16)
def _by_name(names: tuple[str, ...]) -> tuple[frozenset[str], frozenset[str]]:
    statistics = frozenset(filter(_STATISTIC.search, names))
    return statistics, frozenset(filter(_VARIANCE.search, statistics))


@lru_cache(maxsize=16)
def _list_order(names: tuple[str, ...]) -> list[int]:
    """The tensors in the order of their numbers, if they have only numbers for names."""
    plain = plain_names(names)
    return sorted(range(len(names)), key=lambda k: int(plain[k])) if all(map(str.isdecimal, plain)) else []


def unnamed_batch_norms(names: tuple[str, ...], tensors: Sequence[Tensor]) -> Iterator[list[int]]:
    """Each run of two vectors and a counter, after up to two tensors that come before it."""
    order = _list_order(names)
    for place in [place for place, index in enumerate(order) if not tensors[index].shape and place > 1]:
        mean, variance, counter = (tensors[index] for index in order[place - 2 : place + 1])
        vectors = len(mean.shape) == 1 and mean.shape == variance.shape
        if vectors and is_floating(mean.dtype) and is_floating(variance.dtype) and not is_floating(counter.dtype):
            yield order[max(place - 4, 0) : place + 1]
