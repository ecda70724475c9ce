"""Filters that weigh or reject clients by what the server knows of them."""

from collections.abc import Mapping, Sequence
from typing import Annotated

import numpy as np
from pydantic import Field

from fedmeld.cohort.cohort import Cohort
from fedmeld.errors import RoundError, listing
from fedmeld.privacy.clipping import clip_factors
from fedmeld.specs.base import Positive
from fedmeld.steps.base import ClientName, Context, Filter, Rule, State, Step
from fedmeld.steps.solvers.location import lower_median

_LONGEST = 3  # times the median length

Scores = dict[ClientName, Annotated[float, Field(ge=0, le=1e100)]]


def check_scored(scores: Mapping[str, float], names: Sequence[str], state: State) -> None:
    """Scores keyed by the wrong kind of name would silently do nothing. One match, ever, is enough."""
    if "matched" not in state and scores and names:
        if scores.keys().isdisjoint(names):
            raise RoundError(
                f"The quality scores are for {listing(scores)}, and match none of the clients: {listing(names, 20)}."
            )
        state["matched"] = np.array(True)


class Quality(Filter):
    """Multiply each client's weight by its score, or by 1 if it has none.

    Fails, and lists the names seen, if no score belongs to any client.
    """

    scores: Scores

    defence = False
    per_client = only_weights = needs_names = True

    def check_names(self, names: Sequence[str], state: State) -> None:
        check_scored(self.scores, names, state)

    def apply(self, cohort: Cohort, context: Context) -> Cohort:
        return cohort.reweighted(cohort.weights * [self.scores.get(name, 1.0) for name in cohort.names])


def _bounded(cohort: Cohort) -> Cohort:
    """A score such as accuracy does not see a model's scale, so a huge one can score as well as any."""
    norms = cohort.norms()
    return cohort.scaled(clip_factors(norms, _LONGEST * lower_median(norms[norms > 0]))) if norms.any() else cohort


class Attention(Filter):
    """Replace the weights by softmax(score / temperature), from the server's validation of each model.

    Higher scores are better. The default suits a score such as accuracy: a model 0.35 below the best
    gets a thousandth of its weight. No weight is zero, so deltas are first clipped to three times the
    median length. One validation for each client.
    """

    temperature: Positive = 0.05

    defence = False
    only_weights = needs_names = True
    needs_callable = "validate"

    def apply(self, cohort: Cohort, context: Context) -> Cohort:
        scores = np.array([context.scores[name] for name in cohort.names])
        return _bounded(cohort).reweighted(np.exp((scores - scores.max()) / self.temperature))


class Gate(Filter):
    """Reject a model that scores below the global model, and over `margin` below the best of them all.

    Those that pass are clipped to three times their median length. An untrained global model thus sets no low bar
    for long. Higher scores are better, and the default suits a score such as accuracy. One validation for each
    client, and one more. With `compare=False`, each model is held only to the global one's score less `margin`, and
    is not clipped. It can then stream, and before `private_mean`, which clips by itself, it always works so.
    """

    margin: Annotated[float, Field(ge=0)] = 0.1
    compare: bool = True

    needs_names = needs_base = True
    needs_callable = "validate"

    @property
    def per_client(self) -> bool:  # type: ignore[override]
        return not self.compare

    def beside(self, steps: Sequence[Step]) -> Step:
        private = any(isinstance(step, Rule) and type(step).privacy is not Rule.privacy for step in steps)
        return self.model_copy(update={"compare": False}) if private else self

    def apply(self, cohort: Cohort, context: Context) -> Cohort:
        own = context.own_score
        if not np.isfinite(own):
            raise RoundError(f"The gate cannot work: validate gives the global model a score of {own}.")
        scores = {name: context.scores[name] for name in cohort.names}
        best = max([own, *scores.values()]) if self.compare else own
        bar = f"the global model's {own:.4g}"
        reasons = {
            name: f"its score {score:.4g} is over {self.margin:g} below {bar}"
            if score < own - self.margin
            else f"its score {score:.4g} is below {bar}, and over {self.margin:g} below the best, {best:.4g}"
            for name, score in scores.items()
            if score < min(own, best - self.margin)
        }
        passed = context.reject(cohort, reasons)
        return _bounded(passed) if self.compare and len(passed) else passed


class CapWeights(Filter):
    """Lower the largest weights until none exceeds `share` of the total.

    The others keep their proportions. If there are fewer than 1 / share clients of positive weight,
    no weights can meet the cap, and they weigh equally.
    """

    share: Annotated[float, Field(gt=0, le=1)]

    defence = False
    only_weights = True

    def apply(self, cohort: Cohort, context: Context) -> Cohort:
        if np.count_nonzero(cohort.weights) * self.share <= 1 + 1e-12:
            return cohort.reweighted(cohort.weights > 0)
        # The floor keeps a weight such as 1e-320 from taking the cap, and so all the others, down to zero.
        weights = np.maximum(cohort.weights / cohort.weights.max(), 1e-200 * (cohort.weights > 0))
        falling = np.sort(weights)[::-1]
        rest = np.cumsum(falling[::-1])[::-1]
        # With k weights capped at c, c = share · (k c + rest[k]). The first k that suffices is the one.
        room = 1 - self.share * np.arange(len(weights))
        capped = int(np.argmax(falling * room <= self.share * rest))
        return cohort.reweighted(np.minimum(weights, self.share * rest[capped] / room[capped]))
