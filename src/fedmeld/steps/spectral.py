"""Rules that look for the direction in which the updates vary most."""

import math

import numpy as np

from fedmeld.cohort.cohort import Cohort
from fedmeld.cohort.passes import Point
from fedmeld.errors import RoundError
from fedmeld.steps.base import Context, Faulty, Rule
from fedmeld.steps.solvers.eigen import least_varying, top_eigenpair

MOST_SUBSETS = 1_000_000
_MOST_SUBSET_WORK = 2e10  # subsets × n²


class CAF(Rule):
    """Covariance-bound agnostic filter: fade out updates that lie far along the top eigenvector.

    Starts with weights cᵢ = 1. While Σc > n − 2f, takes the weighted mean μ and the top eigenpair
    (λ, v) of the weighted covariance, and sets cᵢ ← cᵢ(1 − tᵢ / max t) for tᵢ = ((yᵢ − μ)·v)².
    Returns the μ of least λ. Needs n > 2f. Two passes, n² a coordinate. Allouah et al., 2025, with
    converged eigenvectors.
    """

    f: Faulty = None

    def combine(self, cohort: Cohort, context: Context) -> Point:
        if not context.f:
            return cohort.mean()
        # Close eigenvalues magnify rounding from pass to pass.
        gram, trust = cohort.geometry(exact=True).gram, np.ones(len(cohort))
        best, least_variance = trust.copy(), math.inf
        while trust.sum() > len(cohort) - 2 * context.f:
            # Select, then centre: a dropped row may be so large that it would swamp the others.
            rows = np.flatnonzero(trust)
            shares = trust[rows] / trust.sum()
            centred = gram[np.ix_(rows, rows)]
            centred -= shares @ centred
            centred -= (centred @ shares)[:, None]
            roots = np.sqrt(shares)
            variance, vector = top_eigenpair(centred * roots * roots[:, None])
            if variance < least_variance:
                best, least_variance = trust.copy(), variance
            offsets = np.abs(centred @ (roots * vector))
            if not variance > 0 or not offsets.max() > 0:
                break
            kept = 1 - (offsets / offsets.max()) ** 2
            trust[rows] *= np.where(kept > 1e-12, kept, 0)  # copies of the farthest differ only by rounding
        return cohort.mean(best)


class SMEA(Rule):
    """Smallest maximum eigenvalue averaging: the mean of the n − f whose covariance has the least top eigenvalue.

    Needs n > 2f. Two passes, n² a coordinate, and a search of all C(n, f) subsets, which may number
    at most a million and at most 2·10¹⁰ / n². Allouah et al., 2023, with exact eigenvalues.
    """

    f: Faulty = None
    weighted: bool = False

    def combine(self, cohort: Cohort, context: Context) -> Point:
        count = len(cohort)
        if not context.f:
            return cohort.mean()
        limit = min(MOST_SUBSETS, int(_MOST_SUBSET_WORK / count**2))
        if math.comb(count, min(context.f, 32)) > limit:
            raise RoundError(
                f"smea would search every way to drop {context.f} of {count} updates, and the limit is {limit:,} "
                "subsets. Put bucketing first, lower f, or use caf."
            )
        return cohort.mean_of(least_varying(cohort.geometry().gram, context.f))
