"""Rules that choose among the updates by their distances from one another."""

import numpy as np

from fedmeld.cohort.cohort import Cohort
from fedmeld.cohort.passes import Point
from fedmeld.errors import RoundError, listing, warn
from fedmeld.models.tensors import Array
from fedmeld.specs.base import Count
from fedmeld.steps.base import ClientName, Context, Faulty, Rule
from fedmeld.steps.coordinate import MEDIAN_OF_TWO
from fedmeld.steps.solvers.cover import least_diameter
from fedmeld.steps.solvers.repeated_krum import repeated_krum
from fedmeld.steps.solvers.weiszfeld import weiszfeld


def least(values: Array, count: int) -> Array:
    """The indices of the `count` least values along the last axis. Ties go to the first."""
    return values.argsort(kind="stable")[..., :count]


def _krum_scores(cohort: Cohort, f: int) -> Array:
    nearest = len(cohort) - f - 2 + 1  # each row's own zero is among them
    return cohort.geometry().by_row(lambda distances: np.add.reduce(distances[:, :nearest], axis=1))


class Krum(Rule):
    """The update with the least sum of squared distances to its n − f − 2 nearest.

    Needs n ≥ 2f + 3. One pass, n² a coordinate. Blanchard et al., 2017.
    """

    f: Faulty = None

    def clients_needed(self, f: int) -> int:
        return 2 * f + 3

    def combine(self, cohort: Cohort, context: Context) -> Point:
        return cohort.update(int(_krum_scores(cohort, context.f).argmin()))


class MultiKrum(Rule):
    """The mean of the m updates with the best Krum scores; m is n − f unless given.

    Needs n ≥ 2f + 3. Two passes, n² a coordinate. Blanchard et al., 2017. When clients are missing,
    a given m falls by their number, but not below n − f, so that it never lets in more bad ones.
    """

    f: Faulty = None
    m: Count | None = None
    weighted: bool = False

    def clients_needed(self, f: int) -> int:
        return 2 * f + 3

    def combine(self, cohort: Cohort, context: Context) -> Point:
        keep = len(cohort) - context.f
        if self.m is not None:
            if self.m > len(cohort) + context.missing:
                raise RoundError(f"{self} needs at least {self.m} clients, and there are {len(cohort)}.")
            keep = max(min(self.m, keep), self.m - context.missing)
        return cohort.mean_of(least(_krum_scores(cohort, context.f), keep))


class Bulyan(Rule):
    """Repeat Krum on those left to pick n − 2f; in each coordinate, average the n − 4f nearest their median.

    Needs n ≥ 4f + 3. Two passes, n² a coordinate. El Mhamdi et al., 2018. Krum keeps at least one
    neighbour, and then the two nearest each other tie: the first is picked.
    """

    f: Faulty = None

    def clients_needed(self, f: int) -> int:
        return 4 * f + 3

    def combine(self, cohort: Cohort, context: Context) -> Point:
        if not context.f:
            return cohort.mean()
        picked = repeated_krum(cohort.geometry().squared_distances(), context.f, len(cohort) - 2 * context.f)
        return cohort.take(np.sort(picked)).mean_near_median(len(cohort) - 4 * context.f)


class MDA(Rule):
    """Minimum diameter averaging: the mean of the n − f updates with the least diameter.

    Needs n > 2f. Two passes, n² a coordinate, and an exact search for a vertex cover, which gives up
    with an error past a limit. Of equal subsets, the first. Rousseeuw, 1985; El Mhamdi et al., 2018.
    """

    f: Faulty = None
    weighted: bool = False

    def combine(self, cohort: Cohort, context: Context) -> Point:
        if not context.f:
            return cohort.mean()
        return cohort.mean_of(least_diameter(cohort.geometry().squared_distances(), context.f))


class MoNNA(Rule):
    """The mean of the n − f updates nearest that of the client named `trusted`.

    Needs n > 2f, and that client's update. Two passes. Farhadkhani et al., 2023, without their
    client momentum, which is a step of its own.
    """

    f: Faulty = None
    trusted: ClientName
    weighted: bool = False

    name = "monna"
    needs_names = True

    def combine(self, cohort: Cohort, context: Context) -> Point:
        if self.trusted not in cohort.names:
            raise RoundError(
                f"The trusted client {self.trusted!r} is not among the accepted: {listing(cohort.names, 20)}."
            )
        distances = cohort.rebased(cohort.update(cohort.names.index(self.trusted))).norms()
        return cohort.mean_of(least(distances, len(cohort) - context.f))


class GeometricMedian(Rule):
    """The point with the least sum of distances to the updates.

    Withstands any minority. Two passes, n² a coordinate. Pillutla et al., 2022, but Weiszfeld's
    iteration runs to convergence, on the Gram matrix, with the step of Vardi and Zhang, 2000. With
    more updates than coordinates it runs on the updates themselves, which are then the smaller.
    """

    weighted: bool = False

    def combine(self, cohort: Cohort, context: Context) -> Point:
        if len(cohort) == 2 and not self.weighted:
            warn(MEDIAN_OF_TWO)
            return cohort.mean()
        return cohort.mean(weiszfeld(cohort))

    def withstands(self, count: int, f: int) -> int:
        return (count - 1) // 2
