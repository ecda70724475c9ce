"""Steps against backdoors: updates that leave accuracy alone, and teach the model to obey a trigger."""

import math
from collections.abc import Sequence

import numpy as np

from fedmeld.cohort.cohort import Cohort
from fedmeld.cohort.passes import Point
from fedmeld.errors import RoundError
from fedmeld.models.tensors import Array
from fedmeld.privacy.clipping import clip_factors
from fedmeld.specs.base import Count, NotNegative
from fedmeld.steps.base import Context, Faulty, Filter, Rule, State
from fedmeld.steps.roster import note, recall

_FAR = 8
_SKETCH_SIZE = 4096


def _cosines(gram: Array) -> Array:
    """A zero vector is at right angles to all."""
    lengths = np.sqrt(gram.diagonal())
    lengths = np.where(lengths, lengths, 1)
    cosines: Array = (gram / lengths / lengths[:, None]).clip(-1, 1)
    return cosines


class ConformingMean(Rule):
    """The mean of the n − f deltas that reach least into coordinates that the others leave alone.

    A trigger uses inputs that honest data hardly does. The deltas are clipped to the (f + 1)th longest. With sⱼ the
    (f + 1)th largest |Δᵢⱼ|, which f attackers cannot raise above every honest one, a delta's reach is
    Σⱼ max(|Δᵢⱼ| − 8sⱼ, 0)². Ties go to the shorter delta. Needs n > 2f. Three passes.
    """

    f: Faulty = None
    weighted: bool = False

    needs_base = True

    def combine(self, cohort: Cohort, context: Context) -> Point:
        norms, kept = cohort.norms(), len(cohort) - context.f
        clipped, reach = cohort.scaled(clip_factors(norms, np.sort(norms)[kept - 1])), np.zeros(len(cohort))
        for _, tile in clipped.tiles() if context.f else ():
            np.abs(tile, out=tile)
            tile -= _FAR * np.sort(tile, axis=0)[kept - 1]
            reach += np.square(tile.clip(min=0)).sum(axis=1)
        return clipped.mean_of(np.lexsort((norms, reach))[:kept])


class Flame(Rule):
    """Keep the densest majority by cosine, clip it to the median S of all n norms, average, and add N(0, (noise·S)²).

    The majority is HDBSCAN's one cluster of at least ⌊n/2⌋ + 1, which always exists. The noise follows from the seed,
    and gives no privacy. Two passes, n² a coordinate. Nguyen et al., 2022, with the cosines of deltas.
    """

    noise: NotNegative = 0.001

    needs_base = True

    def combine(self, cohort: Cohort, context: Context) -> Point:
        from sklearn.cluster import HDBSCAN  # slow to import

        norms, admitted = cohort.norms(), np.ones(len(cohort), bool)
        if len(cohort) > 2:
            distances = 1 - _cosines(cohort.gram())
            np.fill_diagonal(distances, 0)
            clusters = HDBSCAN(len(cohort) // 2 + 1, 1, metric="precomputed", allow_single_cluster=True, copy=False)
            admitted = clusters.fit_predict(np.minimum(distances, distances.T)) == 0
        bound = float(np.median(norms))
        point = cohort.sum(admitted * clip_factors(norms, bound) / admitted.sum())
        if not self.noise:
            return point
        noise = self.noise * bound * context.rng().standard_normal(cohort.size)
        return cohort.point(cohort.delta(point) + noise, point.shares)

    def withstands(self, count: int, f: int) -> int:
        return (count - 1) // 2


class RLR(Filter):
    """Robust learning rate: reverse every delta in each coordinate where |Σ sign(Δᵢ)| < `threshold`.

    That reverses the result of a mean, median or trimmed mean there. The threshold must exceed the attackers'
    number, and is by default ⌊n/5⌋ + 1. It undoes learning wherever honest clients disagree, and bounds no delta.
    No pass of its own. Ozdayi et al., 2021.
    """

    threshold: Count | None = None

    needs_base = True

    def apply(self, cohort: Cohort, context: Context) -> Cohort:
        threshold = self.threshold or len(cohort) // 5 + 1
        if threshold > len(cohort):
            raise RoundError(f"{self} would reverse every coordinate, since the round has {len(cohort)} updates.")
        return cohort.map(lambda tile: np.where(np.abs(np.sign(tile).sum(axis=0)) < threshold, -tile, tile))


class FoolsGold(Rule):
    """Weigh a client down by the highest cosine between the sum of its deltas so far and another's.

    With vᵢ = max(0, maxⱼ csᵢⱼ), csᵢⱼ shrinks by vᵢ/vⱼ where vⱼ > vᵢ. Then αᵢ = 1 − maxⱼ csᵢⱼ, over the largest, and the
    weight is ln(α/(1 − α)) + ½, within 0 to 1. It needs no honest majority, but misses a lone attacker, and takes
    honest clients with like data for sybils. Two passes. Keeps a sketch of 4,096 numbers for each client, which is
    exact for a model no larger. Fung et al., 2020, with the weights scaled to sum to one and all features alike.
    """

    name = "foolsgold"
    needs_base = needs_names = True

    def combine(self, cohort: Cohort, context: Context) -> Point:
        sums = _added(context.state, cohort.names, _sketches(cohort))
        largest = np.abs(sums).max(axis=1, keepdims=True, initial=0)
        sums = sums / np.where(largest, largest, 1)  # or their products might overflow
        cosines = _cosines(sums @ sums.T)
        np.fill_diagonal(cosines, 0)
        highest = cosines.max(axis=1)
        cosines *= np.divide(highest[:, None], highest, out=np.ones_like(cosines), where=highest > highest[:, None])
        alpha = 1 - cosines.max(axis=1)
        if alpha.max() < 1e-9:  # all are alike, so none stands out
            return cohort.mean()
        alpha = (alpha / alpha.max()).clip(1e-9, 0.99)
        return cohort.mean((np.log(alpha / (1 - alpha)) + 0.5).clip(0, 1))


def _sketches(cohort: Cohort) -> Array:
    """Each delta folded onto a few coordinates under fixed random signs, which keeps products on average."""
    size = min(cohort.size, _SKETCH_SIZE)
    sketches = np.zeros((len(cohort), size))
    for columns, tile in cohort.tiles():
        for fold in range(columns.start // size, math.ceil(columns.stop / size)):
            low, high = max(columns.start, fold * size), min(columns.stop, (fold + 1) * size)
            places = slice(low - fold * size, high - fold * size)
            signs = np.where(np.random.PCG64(fold).random_raw(size)[places] & 1, 1.0, -1.0)
            sketches[:, places] += tile[:, low - columns.start : high - columns.start] * signs
    return sketches


def _added(state: State, names: Sequence[str], sketches: Array) -> Array:
    """Add these to the clients' sums, and give those."""
    sums, rows = state.get("sums", sketches[:0]), recall(state, "row", names, -1).astype(int)
    new = rows < 0
    rows[new] = len(sums) + np.arange(new.sum())
    note(state, "row", names, rows)
    sums = state["sums"] = np.concatenate([sums, np.zeros_like(sketches[new])])
    sums[rows] += sketches
    added: Array = sums[rows]
    return added
