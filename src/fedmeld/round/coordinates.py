"""A shortcut for strategies that only combine whole updates: short vectors take the place of LoRA's products.

Each begins with a point in n dimensions that has the products' own lengths and angles. It ends with a
tag, a row of the identity too small to affect any distance. Such a strategy combines the tags as it
does the updates, so the tag of its result holds its coefficients, and no product is ever formed.
"""

from collections.abc import Sequence

import numpy as np

from fedmeld.cohort.geometry import LARGEST_SQUARED_NORM
from fedmeld.kernels import threads
from fedmeld.models.tensors import Array
from fedmeld.round.products import Product, gram, squares_and_dots
from fedmeld.round.setting import Setting
from fedmeld.steps.averages import Mean
from fedmeld.steps.base import Sampler, Step
from fedmeld.steps.clients import ClientAlgorithm, FedNova
from fedmeld.steps.clipping import ARC, CGE, CenteredClipping, Clip, Equalise
from fedmeld.steps.distance import MDA, GeometricMedian, Krum, MoNNA, MultiKrum
from fedmeld.steps.mixing import NNM, Bucketing
from fedmeld.steps.optimizers import SGD
from fedmeld.steps.screening import ScreenedMean
from fedmeld.steps.spectral import CAF, SMEA
from fedmeld.steps.weighting import Attention, CapWeights, Gate, Quality

_TAG = 2.0**-300
_SPREAD = 1e8
_MOST_CLIENTS = 512  # the shortcut's cost grows faster than their number, and that of forming the products does not

# Exact classes, since a subclass may do anything.
_BY_LENGTH = frozenset({Mean, SGD, FedNova, Clip, Equalise, ARC, CGE, Quality, Attention, Gate, CapWeights})
_BY_ANGLE = frozenset({Krum, MultiKrum, MDA, MoNNA, GeometricMedian, NNM, Bucketing, CAF, SMEA, ScreenedMean})


def _kinds(setting: Setting) -> set[type[Step]]:
    """Those of the steps that see the updates."""
    return {
        type(step)
        for step in setting.strategy.steps
        if not isinstance(step, Sampler) and getattr(type(step), "receive", None) is not ClientAlgorithm.receive
    }


def suffice(setting: Setting, clients: int) -> bool:
    """Whether the round's result is a sum of whole updates, and no step keeps a vector for the next."""
    others = _kinds(setting) - _BY_LENGTH - _BY_ANGLE
    return 0 < clients <= _MOST_CLIENTS and (not others or (others == {CenteredClipping} and not setting.remembers))


def coordinates(setting: Setting, layers: Sequence[Sequence[Product]]) -> Array | None:
    """One row for each model, of which the global one is the last. That of a model which is not finite is NaN.

    None if buckets could hide a payload: where two huge products cancel, these rows keep too few digits of the rest.
    """
    count, angles = len(layers[0]), not _kinds(setting) <= _BY_LENGTH
    total = np.zeros((count if angles else 2, count))
    threads.run(gram if angles else squares_and_dots, layers, total.__iadd__)
    squares = total.diagonal() if angles else total[0]
    usable = np.flatnonzero(squares <= LARGEST_SQUARED_NORM)
    if (
        Bucketing in _kinds(setting)
        and len(usable)
        and squares[usable].max() > _SPREAD * np.quantile(squares[usable], 0.25)
    ):
        return None
    rows = np.full((count, 2 * count), np.nan)
    rows[usable] = 0
    rows[usable, count + usable] = _TAG
    if angles:
        # From the cosines, so that a huge product's rounding error does not swamp the others.
        norms = np.sqrt(squares[usable])
        divisors = np.where(norms > 0, norms, 1)
        values, vectors = np.linalg.eigh(total[np.ix_(usable, usable)] / divisors / divisors[:, None])
        rows[usable, : len(usable)] = norms[:, None] * vectors * np.sqrt(values.clip(0))
    else:  # each has its part along the last model, and the rest on an axis of its own
        along = total[1, usable] / np.sqrt(squares[-1]) if 0 < squares[-1] <= LARGEST_SQUARED_NORM else 0
        rows[usable, usable] = np.sqrt((squares[usable] - np.square(along)).clip(0))
        rows[usable, count - 1] = along
    return rows


def coefficients(rows: Array, result: Array) -> Array:
    """How much of each model the strategy's result holds."""
    count = len(rows)
    found = result[count:] / _TAG
    lengths = np.abs(found) * np.linalg.norm(np.nan_to_num(rows[:, :count]), axis=1)
    # What rounding leaves of a model that was not chosen would only add to the rank.
    return np.where((np.abs(found) > 1e-12) | (lengths > 1e-12 * lengths.sum()), found, 0)
