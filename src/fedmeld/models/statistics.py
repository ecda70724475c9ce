"""Recognising running statistics, such as BatchNorm's, and whatever else a forward pass keeps up to date."""

import re
from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

from fedmeld.models.containers import EXTRA_STATE, Flat
from fedmeld.models.modules import keras_paths
from fedmeld.models.naming import split_name
from fedmeld.models.unnamed import batch_norms

_STATISTIC = re.compile(
    r"(running|moving)_(mean|var|variance|std|stddev)(:0)?$"
    rf"|(^|[./])(batch_stats|{EXTRA_STATE})([./]|$)"
    r"|parametrizations\.\w+\.\d+\.(_u|_v|base)$|[./]vector_u$"  # spectral norm in torch and Keras
    r"|spectral_normalization(_\d+)?[./]vars[./]1$"
)
_VARIANCE = re.compile(r"(^|[./_])(var|variance|std|stddev)(:0)?$|(^|[./])var_ema[./]")
# Names too common to go by alone: those that a layer must have, and those that are then its statistics.
_TOGETHER = [
    (set(needed.split()), statistics.split())
    for needed, statistics in (
        ("mean var", "mean var count"),  # Flax NNX
        ("mean variance", "mean variance count"),  # Keras's Normalization
        ("average hidden", "average hidden"),  # Haiku
        ("u0 sigma", "u0 sigma"),  # Haiku's spectral norm
        ("weight_orig weight_u", "weight_u weight_v"),  # torch's older spectral norm
        ("weight_orig weight_mask", "weight_mask"),  # pruning
        ("bias_orig bias_mask", "bias_mask"),
        ("min_val max_val", "min_val max_val eps"),  # the observers of quantisation-aware training
        ("observer_enabled scale", "scale zero_point"),
    )
]


class Statistics(NamedTuple):
    names: frozenset[str]
    variances: frozenset[str]
    doubtful: frozenset[str] = frozenset()
    """Tensors that may be variances, and may be trained. They are not among the `names`."""


def statistics_of(model: Flat) -> Statistics:
    """Those that names, shapes and values show."""
    if paths := keras_paths(model):
        by_path = _by_name(tuple(paths.values()))
        return Statistics(*(frozenset(name for name in paths if paths[name] in found) for found in by_path))
    named, (norms, doubtful) = _by_name(model.names), batch_norms(model)
    if not norms and not doubtful:
        return named
    means = {model.names[index] for norm in norms for index in norm.means}
    variances = {model.names[index] for norm in norms for index in norm.variances}
    unsure = frozenset(model.names[index] for index in doubtful)
    return Statistics(named.names | means | variances, named.variances | variances, unsure)


@lru_cache(maxsize=16)
def _by_name(names: tuple[str, ...]) -> Statistics:
    found, layers = set(filter(_STATISTIC.search, names)), defaultdict[str, dict[str, str]](dict)
    for name in names:
        layer, leaf = split_name(name)
        layers[layer][leaf] = name
    for leaves in layers.values():
        for needed, statistics in _TOGETHER:
            if needed <= leaves.keys():
                found.update(leaves[leaf] for leaf in statistics if leaf in leaves)
    return Statistics(frozenset(found), frozenset(filter(_VARIANCE.search, found)))
