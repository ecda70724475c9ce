"""The geometric median, as weights on the rows of a Gram matrix."""

import math

import numpy as np

from fedmeld.cohort.geometry import Geometry
from fedmeld.models.tensors import Array

_MOST_STEPS = 10_000
_TOLERANCE = 1e-7  # of the median distance. A test on the objective is fooled by one huge update.


def weiszfeld(geometry: Geometry, shares: Array) -> Array:
    """The weights whose mean of the rows has the least sum of distances, weighted by `shares`."""
    medoid, spread = geometry.medoid(None if shares.min() == shares.max() else shares)
    mix = np.zeros(len(shares))
    mix[medoid] = 1
    if not spread:  # most of the weight is on one point
        return np.where(geometry.squared_distances(slice(medoid, medoid + 1))[0] == 0, shares, 0)
    gram, tolerance = geometry.about(medoid), _TOLERANCE * math.sqrt(spread)
    squares, previous = gram.diagonal(), math.inf

    def distances(point: Array) -> Array:
        products = gram @ point
        result: Array = np.sqrt(np.maximum(squares - 2 * products + point @ products, 0))
        return result

    def length(move: Array) -> float:
        return math.sqrt(max(move @ gram @ move, 0))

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
