"""Rules that add up one term for each client, and so can take updates one at a time."""

from abc import abstractmethod

from fedmeld.cohort.cohort import Cohort
from fedmeld.cohort.passes import Point
from fedmeld.errors import RoundError
from fedmeld.models.tensors import Array
from fedmeld.steps.base import Context, Rule


class Additive(Rule):
    """`Σ termᵢ Δᵢ / denominator`, where each term depends on its own client alone."""

    @abstractmethod
    def terms(self, cohort: Cohort, context: Context) -> Array: ...

    @abstractmethod
    def denominator(self, terms: Array, context: Context) -> float: ...

    def finish(self, point: Point, terms: Array, context: Context) -> Point:
        """What follows the sum."""
        return point

    def combine(self, cohort: Cohort, context: Context) -> Point:
        terms = self.terms(cohort, context)
        return self.finish(cohort.sum(terms / self.denominator(terms, context)), terms, context)


class Mean(Additive):
    """The weighted mean, FedAvg: Σ wᵢyᵢ / Σ wᵢ.

    Withstands no bad client. One pass. McMahan et al., 2017.
    """

    aliases = ("fedavg",)
    defence = False

    def terms(self, cohort: Cohort, context: Context) -> Array:
        return cohort.weights

    def denominator(self, terms: Array, context: Context) -> float:
        if not terms.any():
            raise RoundError("The weights of the updates to be averaged sum to zero.")
        return float(terms.sum())

    def combine(self, cohort: Cohort, context: Context) -> Point:
        return cohort.mean()  # the same sum, without reading the global model
