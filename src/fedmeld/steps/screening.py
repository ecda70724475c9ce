"""The rule behind `robust`: a mean whose weights come from tests that honest clients pass, however skewed."""

import math

import numpy as np

from fedmeld.cohort.cohort import Cohort
from fedmeld.cohort.passes import Point
from fedmeld.models.tensors import Array
from fedmeld.privacy.clipping import clip_factors
from fedmeld.steps.base import Context, Rule, State
from fedmeld.steps.response import FIRST_RATE, note_asked, rates_of_asking_for_more
from fedmeld.steps.solvers.eigen import principal_scores
from fedmeld.steps.solvers.location import lower_median, median_distance, standard_scores

_AXES = 10
_FINEST_COSINE = 1e-3  # a smaller spread may be only rounding


class ScreenedMean(Rule):
    """The mean of clipped deltas, with less weight for those that fail any of four tests. It needs no f.

    Response: after the model moves one way, an honest client asks for less of that. The weight fades out for one
    that asked for more in 25% to 45% of recent rounds. Crowding: a delta whose squared cosines with those that remain
    sum to c gets min(1, median c / c)², so that colluders share a vote. Outliers: the weight fades out from 6 to 12
    robust deviations along any of the ten principal axes of the deltas' directions. The path, which is the sum of the
    rule's past results: the weight fades to a fifth from 2 to 3.6 deviations along it.

    A delta of weight w is clipped to max(1, 3w²) times the median length, or less where the lengths vary little, and
    to the median if it leans against the majority along the path. A client that asks for more in under 10% of rounds
    keeps at least half its weight. Along the path the mean is winsorised at one deviation. No minority can make the
    move five times as long as the longest honest delta.

    Needs three clients. Three passes, n² a coordinate, and two models of state. One merge, or a round of LoRA's
    factors, has no past and is tested only for crowding and outliers. The rule is our own: see docs/study.md.
    """

    needs_base = True

    def clients_needed(self, f: int) -> int:
        return 3

    def withstands(self, count: int, f: int) -> int:
        return (count - 1) // 2

    def combine(self, cohort: Cohort, context: Context) -> Point:
        (cosines, norms), state = _cosines(cohort), context.state
        past = state.get("past") if context.remembers else None
        along_path, rates = np.zeros(len(norms)), np.full(len(norms), FIRST_RATE)
        if past is not None:
            along_path, along_last = cohort.dot(past)
            along_path /= state["path_length"]
            rates = rates_of_asking_for_more(state, cohort.names, along_last)
        leanings = along_path / np.maximum(norms, 1e-150)

        weights = np.clip(1 - (rates - max(lower_median(rates), 0.25)) / 0.2, 1e-3, 1)
        weights *= _uncrowded(cosines, weights)
        weights *= _inlying(cosines, weights) * (1 if past is None else _on_path(leanings, weights))
        usual = lower_median(norms)
        bounds = np.clip(3 * usual * weights**2, usual, usual + 12 * median_distance(norms))
        factors = clip_factors(norms, np.where(leanings * lower_median(leanings) < 0, usual, bounds))
        # The honest holders of a class that the model gets wrong fail most tests, but they do respond.
        weights = np.maximum(weights, np.clip(1 - rates / FIRST_RATE, 0, 0.5))
        weights /= weights.sum()
        point = cohort.sum(weights * factors)
        if not context.remembers:
            return point

        move, pull = cohort.delta(point), _winsorising(along_path * factors, weights)
        if past is not None:
            move += pull / float(state["path_length"]) * past[0]
        _remember(state, move)
        note_asked(state, cohort.names, norms * (cosines @ (weights * factors * norms)) + pull * along_path)
        return cohort.point(move, point.shares)


def _cosines(cohort: Cohort) -> tuple[Array, Array]:
    """Those between the deltas, which are zero for a zero delta; and the deltas' lengths."""
    cosines = cohort.gram()
    norms = np.sqrt(cosines.diagonal())
    inverses = np.divide(1, norms, out=np.zeros(len(norms)), where=norms > 1e-150)
    cosines *= inverses
    cosines *= inverses[:, None]
    return cosines, norms


def _uncrowded(cosines: Array, weights: Array) -> Array:
    """Others count by their weight, so that those already found out do not crowd the clients whom they oppose."""
    crowding = np.maximum(np.einsum("ij,ij,j->i", cosines, cosines, weights) + 1 - weights, 1)
    factors: Array = np.minimum(lower_median(crowding) / crowding, 1) ** 2
    return factors


def _inlying(cosines: Array, weights: Array) -> Array:
    """One for a delta that is near the others on every principal axis, down to zero. Half of them always get one."""
    axes = principal_scores(cosines, min(_AXES, len(cosines) // 2))
    distances = standard_scores(axes, weights, _FINEST_COSINE).max(axis=1, initial=0)
    factors: Array = np.clip(2 - distances / max(lower_median(distances), 6), 0, 1)
    return factors


def _on_path(leanings: Array, weights: Array) -> Array:
    return np.clip(2 - standard_scores(leanings[:, None], weights, _FINEST_COSINE)[:, 0] / 2, 0.2, 1)


def _winsorising(values: Array, shares: Array) -> float:
    """How the weighted mean changes if the values are held within a deviation of their median."""
    middle, deviation = lower_median(values), 1.48 * median_distance(values)
    return float(shares @ (values.clip(middle - deviation, middle + deviation) - values))


def _remember(state: State, move: Array) -> None:
    """Keep the path and this move side by side, so that one pass measures the deltas along both."""
    state["past"], before = np.empty((2, len(move)), move.dtype), state.get("past", [0])[0]
    path = np.add(before, move, out=state["past"][0])
    state["past"][1] = move
    state["path_length"] = np.array(math.sqrt(np.einsum("i,i->", path, path, dtype=np.float64)) or 1.0)
