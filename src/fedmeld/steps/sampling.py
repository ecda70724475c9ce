"""Client selection: a function of the seed, the round and the sorted names."""

import math
import numbers
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from fractions import Fraction as Exact
from typing import Annotated, Any

import numpy as np
from pydantic import Field, PlainValidator

from fedmeld.errors import RoundError
from fedmeld.models.tensors import Array
from fedmeld.specs.base import Fraction
from fedmeld.steps.base import Context, Sampler, State
from fedmeld.steps.roster import note, recall
from fedmeld.steps.weighting import Scores, check_scored


def _size(value: Any) -> int | float:
    if isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 1:
        return int(value)
    if isinstance(value, float) and 0 < value <= 1:
        return float(value)
    raise ValueError("should be a count such as 10, or a share such as 0.1")


Size = Annotated[int | float, PlainValidator(_size)]


def places(size: float, available: int) -> int:
    return min(size if isinstance(size, int) else max(math.floor(Exact(str(size)) * available), 1), available)


class Uniform(Sampler):
    """Invite `size` clients, a count or a share of those available, all equally likely."""

    size: Size

    def draw(self, names: Sequence[str], context: Context) -> Sequence[str]:
        return [names[k] for k in context.rng().choice(len(names), places(self.size, len(names)), replace=False)]


class Poisson(Sampler):
    """Invite each client on its own with probability `rate`. The one sampler that amplifies privacy."""

    rate: Annotated[float, Field(gt=0, le=1)]

    def draw(self, names: Sequence[str], context: Context) -> Sequence[str]:
        return [names[k] for k in np.flatnonzero(context.rng().random(len(names)) < self.rate).tolist()]


class _Ranking(Sampler):
    size: Size
    explore: Fraction = 0.2

    @abstractmethod
    def priorities(self, names: Sequence[str], context: Context) -> Array: ...

    def draw(self, names: Sequence[str], context: Context) -> Sequence[str]:
        rng, count = context.rng(), places(self.size, len(names))
        # Rounding at random keeps exploration alive even with one place a round.
        best = count - math.floor(count * self.explore + rng.random())
        shuffled = rng.permutation(len(names))
        ranked = shuffled[np.argsort(-self.priorities(names, context)[shuffled], kind="stable")]
        return [names[k] for k in (*ranked[:best], *rng.choice(ranked[best:], count - best, replace=False))]


class HighestQuality(_Ranking):
    """Invite the `size` clients with the highest scores, where a client without one has 1.

    A share `explore` of the places goes to others at random, so that no client starves.
    """

    size: Size
    scores: Scores

    def check_names(self, names: Sequence[str], state: State) -> None:
        check_scored(self.scores, names, state)

    def priorities(self, names: Sequence[str], context: Context) -> Array:
        return np.array([self.scores.get(name, 1.0) for name in names])


class HighestLoss(_Ranking):
    """Invite the `size` clients whose last reported `metric` was highest, and first those never heard.

    A share `explore` of the places goes to others at random. After Cho et al., 2020.
    """

    size: Size
    metric: str = "loss"

    reads_metrics = True

    def priorities(self, names: Sequence[str], context: Context) -> Array:
        return recall(context.state, "losses", names, np.inf)

    def observe(self, metrics: Mapping[str, Mapping[str, float]], context: Context) -> None:
        reported = {name: values[self.metric] for name, values in metrics.items() if self.metric in values}
        if metrics and not reported and not context.state:
            raise RoundError(f"{self} needs clients to report the metric {self.metric!r}, and none did.")
        # Saying nothing must not keep a client at the front for ever.
        latest = [reported.get(name, np.finfo(float).min) for name in metrics]
        note(context.state, "losses", list(metrics), latest)
