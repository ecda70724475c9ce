"""Steps that go by the lengths of deltas."""

import math
from typing import Annotated

import numpy as np
from pydantic import Field

from fedmeld.cohort.cohort import Cohort, normalised
from fedmeld.cohort.geometry import MOST_ROWS, distances_from
from fedmeld.cohort.passes import Point
from fedmeld.models.tensors import Array
from fedmeld.privacy.clipping import adapted, clip_factors
from fedmeld.specs.base import Positive
from fedmeld.steps.base import Context, Faulty, Filter, Rule
from fedmeld.steps.distance import least
from fedmeld.steps.response import note_asked, rates_of_asking_for_more

_ROWS_FOR_A_PASS = 64  # the Gram matrix of this many rows takes as long as a step on the rows themselves

Quantile = Annotated[float, Field(gt=0, lt=1)]


class Clip(Filter):
    """Shorten each whole delta to at most `norm`: Δ · min(1, norm / ‖Δ‖).

    One pass. With `quantile`, the bound follows that quantile of the norms, by at most a fifth a
    round, from `norm` or else from the first round's own. With neither, it follows their median.
    """

    norm: Positive | None = None
    quantile: Quantile | None = None

    needs_base = True

    @property
    def per_client(self) -> bool:  # type: ignore[override]
        return self.norm is not None and self.quantile is None

    def lost_in_one_merge(self) -> str | None:
        return "its quantile" if self.norm and self.quantile else None

    def apply(self, cohort: Cohort, context: Context) -> Cohort:
        norms, quantile = cohort.norms(), self.quantile or 0.5
        bound = float(context.state.get("bound", self.norm or np.quantile(norms, quantile, method="lower")))
        if bound and not self.per_client:
            context.state["bound"] = adapted(bound, float(np.mean(norms <= bound)), quantile)
        return cohort.scaled(clip_factors(norms, bound))


class ARC(Filter):
    """Adaptive robust clipping: shorten the ⌊2f(n − f)/n⌋ longest deltas to the length of the next.

    Needs n > 2f. One pass. Allouah et al., 2025.
    """

    f: Faulty = None

    needs_base = True

    def apply(self, cohort: Cohort, context: Context) -> Cohort:
        norms, count = cohort.norms(), len(cohort)
        clipped = 2 * context.f * (count - context.f) // count
        return cohort.scaled(clip_factors(norms, np.sort(norms)[count - clipped - 1]))


class Equalise(Filter):
    """Scale every delta to the median of their lengths. A zero delta stays zero.

    Honest clients with short deltas then no longer lose to long ones in a rule that goes by distance. One pass.
    """

    aliases = ("equalize",)
    needs_base = True

    def apply(self, cohort: Cohort, context: Context) -> Cohort:
        norms = cohort.norms()
        # Of two deltas the median is their mean, which either could make as long as it likes.
        return cohort.scaled(_stretch(norms, float(np.median(norms) if len(norms) > 2 else norms.min())))


def _stretch(norms: Array, length: float) -> Array:
    """The factors that bring deltas to that length."""
    factors: Array = np.divide(length, norms, out=np.zeros(len(norms)), where=norms > 1e-300 * length)
    return factors


class CenteredClipping(Rule):
    """v ← v + mean(clip(Δᵢ − v, radius)), `steps` times, from last round's v.

    A bad client moves the result by at most steps · radius / n. Two passes; further steps cost a pass
    each or one Gram matrix, whichever is less. Keeps one model of state. Karimireddy et al., 2021.
    Without a radius, each round takes the median distance of the deltas from last round's v.
    """

    radius: Positive | None = None
    steps: Annotated[int, Field(ge=1, le=10_000)] = 1
    weighted: bool = False

    needs_base = True

    def combine(self, cohort: Cohort, context: Context) -> Point:
        around = cohort.rebased(cohort.point(context.state["v"])) if "v" in context.state else cohort
        shares = normalised(cohort.weights)
        gram = around.gram() if len(cohort) < min(_ROWS_FOR_A_PASS * (self.steps - 1), MOST_ROWS) else None
        squares = around.norms() ** 2 if gram is None else gram.diagonal()
        radius = self.radius or math.sqrt(np.quantile(squares, 0.5, method="lower"))
        # v is the start plus Σ mixᵢ (Δᵢ − start), so each step needs only the products of those differences.
        mix = shares * clip_factors(np.sqrt(squares), radius)
        for _ in range(self.steps - 1):
            distances = around.rebased(around.sum(mix)).norms() if gram is None else distances_from(gram, mix)
            pulls = shares * clip_factors(distances, radius)
            mix = mix * (1 - pulls.sum()) + pulls
        point = around.sum(mix)
        if not context.remembers:
            return point
        context.state["v"] = cohort.delta(point)
        return cohort.point(context.state["v"], point.shares)

    def withstands(self, count: int, f: int) -> int:
        return (count - 1) // 2


class CGE(Rule):
    """Comparative gradient elimination: the mean of the n − f shortest deltas.

    Needs n > 2f. Two passes. Gupta et al., 2021. It bounds a bad delta's length, not its direction.
    """

    f: Faulty = None
    weighted: bool = False

    needs_base = True

    def combine(self, cohort: Cohort, context: Context) -> Point:
        return cohort.mean_of(least(cohort.norms(), len(cohort) - context.f))


class FLTrust(Rule):
    """The mean of the deltas rescaled to the length of the server's own, Δ₀, by trust max(0, cos(Δᵢ, Δ₀)).

    Needs `trusted_update`, and no honest majority: the move is never longer than Δ₀, nor against it.
    A zero delta has no trust, and no trust at all leaves the model alone. Three passes. Cao et al., 2021.
    """

    name = "fltrust"
    needs_base = True
    needs_callable = "trusted_update"

    def combine(self, cohort: Cohort, context: Context) -> Point:
        _, cosines, stretch = _against_trusted(cohort, context)
        trust = cosines.clip(0, 1)
        return cohort.point(
            cohort.delta(cohort.sum(stretch * trust / (trust.sum() or 1))), lambda: cohort.shares(trust)
        )

    def withstands(self, count: int, f: int) -> int:
        return count - 1


class AnchoredMean(FLTrust):
    """The plain mean of the server's own delta, Δ₀, and of the deltas with cos(Δᵢ, Δ₀) > 0, rescaled to its length.

    Unlike in `fltrust`, clients add to what the server's rows teach and never take their place: if none agrees, the
    model moves by Δ₀. Needs `trusted_update`, and no honest majority: the move is never longer than Δ₀, nor against
    it. A client that reverses its delta still agrees in half the rounds, so one is also left out while it has lately
    asked for more of the last move in over 30% of them. Five passes, and one model of state.
    """

    def combine(self, cohort: Cohort, context: Context) -> Point:
        own, cosines, stretch = _against_trusted(cohort, context)
        state, agree = context.state, (cosines > 0).astype(float)
        if "move" in state:
            agree *= rates_of_asking_for_more(state, cohort.names, cohort.dot(state["move"])) <= 0.3
        share = 1 / (1 + float(agree.sum()))
        state["move"] = cohort.delta(cohort.sum(share * stretch * agree)) + share * own
        note_asked(state, cohort.names, cohort.dot(state["move"]))
        return cohort.point(state["move"], lambda: cohort.shares(agree))


def _against_trusted(cohort: Cohort, context: Context) -> tuple[Array, Array, Array]:
    """The server's own delta, each delta's cosine with it, and the factors that bring them to its length."""
    assert context.trusted is not None
    own, norms = cohort.delta(context.trusted), cohort.norms()
    length = math.sqrt(np.einsum("i,i->", own, own, dtype=np.float64))
    cosines = np.divide(cohort.dot(own), norms * length, out=np.zeros(len(cohort)), where=norms * length > 0)
    return own, cosines, _stretch(norms, length)
