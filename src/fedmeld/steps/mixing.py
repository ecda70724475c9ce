"""Filters that average updates with one another, so that honest ones look more alike."""

from fedmeld.cohort.cohort import Cohort
from fedmeld.specs.base import Count
from fedmeld.steps.base import Context, Faulty, Filter


class NNM(Filter):
    """Nearest-neighbour mixing: replace each update by the mean of its n − f nearest, itself included.

    Needs n > 2f. One pass, n² a coordinate, and as much again before a coordinate rule. Allouah et al., 2023.
    """

    f: Faulty = None

    def apply(self, cohort: Cohort, context: Context) -> Cohort:
        keep = len(cohort) - context.f
        return cohort.mixed(cohort.geometry().nearest(keep) / keep)


class Bucketing(Filter):
    """Average random groups of `size` updates; the last group may be smaller.

    Later steps see ⌈n / size⌉ updates and the same f. No pass of its own. Karimireddy et al., 2022.
    """

    size: Count = 2

    groups_clients = True

    def clients_needed(self, f: int) -> int:
        return 1

    def clients_before(self, after: int) -> int:
        return (after - 1) * self.size + 1

    def apply(self, cohort: Cohort, context: Context) -> Cohort:
        return cohort.grouped(context.rng().permutation(len(cohort)) // min(self.size, len(cohort)))
