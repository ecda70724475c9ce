"""Filters that weigh or reject clients by what the server knows of them."""

from collections.abc import Mapping, Sequence
from typing import Annotated

import numpy as np
from pydantic import Field

from fedmeld.cohort.cohort import Cohort
from fedmeld.errors import RoundError, listing
from fedmeld.specs.base import Positive
from fedmeld.steps.base import ClientName, Context, Filter, State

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


class Attention(Filter):
    """Replace the weights by softmax(score / temperature), from the server's validation of each model.

    Higher scores are better. The default suits a score such as accuracy: a model 0.35 below the best
    gets a thousandth of its weight. One validation for each client.
    """

    temperature: Positive = 0.05

    defence = False
    only_weights = needs_names = True
    needs_callable = "validate"

    def apply(self, cohort: Cohort, context: Context) -> Cohort:
        scores = np.array([context.scores[name] for name in cohort.names])
        return cohort.reweighted(np.exp((scores - scores.max()) / self.temperature))


class Gate(Filter):
    """Reject a model whose validation score falls more than `margin` below the global model's.

    It needs no honest majority, but lets anything pass while the global model is untrained. Higher scores
    are better, and the default suits a score such as accuracy. One validation for each client, and one more.
    """

    margin: Annotated[float, Field(ge=0)] = 0.1

    per_client = needs_names = needs_base = True
    needs_callable = "validate"

    def apply(self, cohort: Cohort, context: Context) -> Cohort:
        own = context.own_score
        if not np.isfinite(own):
            raise RoundError(f"The gate cannot work: validate gives the global model a score of {own}.")
        reasons = {
            name: f"its score {context.scores[name]:.4g} is over {self.margin:g} below the global model's {own:.4g}"
            for name in cohort.names
            if context.scores[name] < own - self.margin
        }
        return context.reject(cohort, reasons)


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
