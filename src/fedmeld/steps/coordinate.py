"""Rules that rank the clients' values in each coordinate on its own."""

import numpy as np

from fedmeld.cohort.cohort import Cohort
from fedmeld.cohort.matrix import Point
from fedmeld.errors import RoundError, warn
from fedmeld.models.tensors import Array
from fedmeld.steps.base import Context, Faulty, Rule

MEDIAN_OF_TWO = "The median of two updates is only their mean, and withstands nothing. See the preset few_sites."


class Median(Rule):
    """The median of each coordinate; the midpoint for an even count.

    Withstands any minority. One pass, n log² n a coordinate. Yin et al., 2018. With `weighted`, the
    value at half the total weight, which withstands a minority of the weight and is slower.
    """

    weighted: bool = False

    def combine(self, cohort: Cohort, context: Context) -> Point:
        if len(cohort) == 2:
            warn(MEDIAN_OF_TWO)
        if not self.weighted:
            return cohort.trimmed_mean((len(cohort) - 1) // 2)
        weights = _usable_weights(cohort, 0)

        def weigh(values: Array) -> Array:
            order = np.argsort(values, axis=0, kind="stable")
            above = np.cumsum(weights[order], axis=0)
            half, slack = above[-1] / 2, above[-1] * 1e-12
            middle = (above >= half - slack) & (above - weights[order] <= half + slack) & (weights[order] > 0)
            return np.take_along_axis(middle, np.argsort(order, axis=0), axis=0)

        return cohort.weighed(weigh)

    def withstands(self, count: int, f: int) -> int:
        return (count - 1) // 2


class TrimmedMean(Rule):
    """The mean of each coordinate without its f lowest and f highest values.

    Needs n > 2f. One pass, n log² n a coordinate. Yin et al., 2018. With `weighted`, the same values
    are dropped and the rest averaged by weight, which is slower.
    """

    f: Faulty = 0.2
    weighted: bool = False

    def combine(self, cohort: Cohort, context: Context) -> Point:
        if not self.weighted:
            return cohort.trimmed_mean(context.f)
        weights, trim = _usable_weights(cohort, 2 * context.f), context.f

        def weigh(values: Array) -> Array:
            ranks = np.argsort(np.argsort(values, axis=0, kind="stable"), axis=0)
            return weights[:, None] * ((ranks >= trim) & (ranks < len(values) - trim))

        return cohort.weighed(weigh)


def _usable_weights(cohort: Cohort, dropped: int) -> Array:
    if np.count_nonzero(cohort.weights) <= dropped:
        raise RoundError(f"A weighted rule needs more than {dropped} updates of positive weight.")
    weights: Array = cohort.weights / cohort.weights.max()
    return weights


class MeaMed(Rule):
    """In each coordinate, the mean of the n − f values nearest the median.

    Needs n > 2f. One pass, n log² n a coordinate. Xie et al., 2018. Of two values equally near, the
    lower is kept.
    """

    f: Faulty = None

    name = "meamed"

    def combine(self, cohort: Cohort, context: Context) -> Point:
        return cohort.mean_near_median(len(cohort) - context.f)
