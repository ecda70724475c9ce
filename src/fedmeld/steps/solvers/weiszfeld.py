"""The geometric median, as weights on the rows."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from fedmeld.cohort.cohort import Cohort, normalised
from fedmeld.cohort.geometry import distances_from
from fedmeld.cohort.passes import NonFiniteError
from fedmeld.models.tensors import Array

_FEW_ROWS = 128
_MOST_STEPS = 10_000
_TOLERANCE = 1e-7  # of the median distance. A test on the objective is fooled by one huge update.


class _Space(NamedTuple):
    """Measurements of points that are given as weights on the rows."""

    start: int
    """A row among the majority."""
    spread: float
    """How far that majority reaches from it."""
    distances: Callable[[Array], Array]
    length: Callable[[Array], float]


def weiszfeld(cohort: Cohort) -> Array:
    """The weights whose mean of the rows has the least sum of distances, weighted by the cohort's own."""
    shares = normalised(cohort.weights)
    flat = len(cohort) > max(cohort.size, _FEW_ROWS)  # the rows themselves are smaller than their Gram matrix
    start, spread, distances, length = (_on_rows if flat else _on_gram)(cohort, shares)
    mix = np.zeros(len(shares))
    mix[start] = 1
    if not spread:  # most of the weight is on one point
        return np.where(distances(mix) == 0, shares, 0)
    tolerance, previous = _TOLERANCE * spread, math.inf

    def step(point: Array) -> Array:
        """Vardi and Zhang's, which is Weiszfeld's unless the point is on a row."""
        away = distances(point)
        here = away <= tolerance
        pulls = np.divide(shares, away, out=np.zeros(len(shares)), where=~here)
        if not pulls.any():
            return point
        target: Array = pulls / pulls.sum()
        if held := float(shares[here].sum()):
            force = float(pulls.sum()) * length(target - point)
            return np.where(here, shares / held, 0) if force <= held else target + held / force * (point - target)
        return target

    for count in range(1, _MOST_STEPS):
        moved = step(mix)
        change, mix = length(moved - mix), moved
        # Steps shrink by a steady ratio, so what remains is a geometric series.
        if change <= tolerance * (1 - min(change / previous, 0.999)):
            break
        previous = change
        if count % 16 == 0:  # the approach to a median that is itself a row is slow, so try the nearest
            nearest = np.zeros(len(shares))
            nearest[distances(mix).argmin()] = 1
            if length((settled := step(nearest)) - nearest) <= tolerance:
                return settled
    return mix


def _on_gram(cohort: Cohort, shares: Array) -> _Space:
    geometry = cohort.geometry()
    medoid, spread = geometry.medoid(None if shares.min() == shares.max() else shares)
    gram = geometry.about(medoid)
    return _Space(
        medoid, math.sqrt(spread), partial(distances_from, gram), lambda move: math.sqrt(max(move @ gram @ move, 0))
    )


def _on_rows(cohort: Cohort, shares: Array) -> _Space:
    rows = cohort.matrix()

    def lengths(vectors: Array) -> Array:
        result: Array = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
        return result

    start = int(lengths(rows - cohort.delta(cohort.weighted_median())).argmin())
    rows -= rows[start].copy()
    if not np.isfinite(away := lengths(rows)).all():
        raise NonFiniteError
    spread = float(np.quantile(away, 0.5, weights=shares, method="inverted_cdf"))
    return _Space(start, spread, lambda mix: lengths(rows - mix @ rows), lambda move: math.hypot(*move @ rows))
