"""Rules that rank the clients' values in each coordinate on its own."""

from fedmeld.cohort.cohort import Cohort
from fedmeld.cohort.passes import Point
from fedmeld.errors import warn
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
        return cohort.weighted_median() if self.weighted else cohort.trimmed_mean((len(cohort) - 1) // 2)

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
        if 0 < (weighed := cohort.weights.nonzero()[0]).size <= 2 * context.f:  # those of no weight count as missing
            return cohort.take(weighed).weighted_trimmed_mean((len(weighed) - 1) // 2)
        return cohort.weighted_trimmed_mean(context.f)


class MeaMed(Rule):
    """In each coordinate, the mean of the n − f values nearest the median.

    Needs n > 2f. One pass, n log² n a coordinate. Xie et al., 2018. Of two values equally near, the
    lower is kept.
    """

    f: Faulty = None

    name = "meamed"

    def combine(self, cohort: Cohort, context: Context) -> Point:
        return cohort.mean_near_median(len(cohort) - context.f)
