"""Short vectors that stand in for the adapters' products, so that every rule runs on them unchanged.

Each begins with a point in n dimensions that has the products' own lengths and angles. It ends with a
tag, a row of the identity too small to affect any distance. A rule that combines whole updates
combines their tags alike, so the tag of its result holds its coefficients.
"""

import numpy as np

from fedmeld.cohort.geometry import LARGEST_SQUARED_NORM
from fedmeld.errors import StrategyError
from fedmeld.models.tensors import Array
from fedmeld.steps.averages import Mean
from fedmeld.steps.base import Step
from fedmeld.steps.coordinate import MeaMed, Median, TrimmedMean
from fedmeld.steps.distance import Bulyan
from fedmeld.steps.optimizers import Adagrad, Adam
from fedmeld.steps.privacy import PrivateMean
from fedmeld.strategy import Strategy

_TAG = 2.0**-300
_BY_COORDINATE = Median, TrimmedMean, MeaMed, Bulyan, PrivateMean, Adam, Adagrad


def _not_low_rank(culprit: Step | Strategy) -> StrategyError:
    return StrategyError(
        f"{culprit} works on each coordinate, so its result is not low-rank and cannot be an adapter. "
        "Use mean, or a distance rule such as multi_krum or geometric_median."
    )


def check_strategy(strategy: Strategy) -> None:
    for step in strategy.steps:
        if isinstance(step, _BY_COORDINATE):
            raise _not_low_rank(step)


def needs_angles(strategy: Strategy) -> bool:
    return type(strategy.rule) is not Mean or not all(step.only_weights for step in strategy.filters)


def stand_ins(gram: Array) -> Array:
    """One row for each adapter. That of an adapter which is not finite is NaN."""
    count, usable = len(gram), np.flatnonzero(gram.diagonal() <= LARGEST_SQUARED_NORM)
    norms = np.sqrt(gram.diagonal()[usable])
    # From the cosines, so that a huge adapter's rounding error does not swamp the others.
    divisors = np.where(norms > 0, norms, 1)
    values, vectors = np.linalg.eigh(gram[np.ix_(usable, usable)] / divisors / divisors[:, None])
    rows = np.full((count, 2 * count), np.nan)
    rows[usable] = 0
    rows[usable, : len(usable)] = norms[:, None] * vectors * np.sqrt(values.clip(0))
    rows[usable, count + usable] = _TAG
    return rows


def coefficients(rows: Array, result: Array, strategy: Strategy) -> Array:
    """How much of each adapter the strategy's result holds. Refuses a result that is no sum of them."""
    count = len(rows)
    found, points = result[count:] / _TAG, np.nan_to_num(rows[:, :count])
    lengths = np.abs(found) * np.linalg.norm(points, axis=1)
    if not np.linalg.norm(found @ points - result[:count]) <= 1e-6 * lengths.sum():
        raise _not_low_rank(strategy)
    # What rounding leaves of an adapter that was not chosen would only add to the rank.
    return np.where((np.abs(found) > 1e-12) | (lengths > 1e-12 * lengths.sum()), found, 0)
