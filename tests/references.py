"""Each step as its paper writes it, on a plain float64 matrix whose rows are the deltas."""

from itertools import combinations
from statistics import median_low

import numpy as np


def squared_distances(x):
    return np.array([((x - row) ** 2).sum(axis=1) for row in x])


def least(values, count):
    return np.argsort(values, kind="stable")[:count]


def mean(x, weights=None):
    return np.average(x, axis=0, weights=weights)


def median(x):
    return np.median(x, axis=0)


def trimmed_mean(x, f):
    return np.sort(x, axis=0)[f : len(x) - f].mean(axis=0)


def krum_scores(x, f):
    return np.sort(squared_distances(x), axis=1)[:, 1 : 1 + max(len(x) - f - 2, 1)].sum(axis=1)


def krum(x, f):
    return x[krum_scores(x, f).argmin()]


def multi_krum(x, f, m=None):
    return x[least(krum_scores(x, f), m or len(x) - f)].mean(axis=0)


def meamed(x, f):
    ranked = np.sort(x, axis=0)
    nearest = np.argsort(np.abs(ranked - median(x)), axis=0, kind="stable")[: len(x) - f]
    return np.take_along_axis(ranked, nearest, axis=0).mean(axis=0)


def bulyan(x, f):
    left, picked = list(range(len(x))), []
    while len(picked) < len(x) - 2 * f:
        picked.append(left.pop(krum_scores(x[left], f).argmin()))
    return meamed(x[picked], 2 * f)


def geometric_median(x, weights=None):
    weights = np.ones(len(x)) if weights is None else np.asarray(weights, float)
    for row in x:  # a row is the median if the others' pulls do not outweigh it
        away = np.linalg.norm(x - row, axis=1)
        pull = (weights[away > 0] / away[away > 0]) @ (x - row)[away > 0]
        if np.linalg.norm(pull) <= weights[away == 0].sum():
            return row
    point = median(x) + 1e-3 * np.median(np.abs(x - median(x)))
    for _ in range(20_000):
        before, point = point, mean(x, weights / np.linalg.norm(x - point, axis=1))
        if np.linalg.norm(point - before) <= 1e-13 * np.linalg.norm(point):
            break
    return point


def clip(x, norm):
    return np.array([row * min(1, norm / length) if (length := np.linalg.norm(row)) else row for row in x])


def centered_clipping(x, radius, steps=1, v=0):
    for _ in range(steps):
        v = v + clip(x - v, radius).mean(axis=0)
    return v


def mda(x, f):
    distances = squared_distances(x)
    best = min(combinations(range(len(x)), len(x) - f), key=lambda rows: distances[np.ix_(rows, rows)].max())
    return x[list(best)].mean(axis=0)


def smea(x, f):
    subsets = [x[list(rows)] for rows in combinations(range(len(x)), len(x) - f)]
    return min(subsets, key=lambda rows: np.linalg.norm(rows - rows.mean(axis=0), 2)).mean(axis=0)


def caf(x, f):
    c, best, least_variance = np.ones(len(x)), x.mean(axis=0), np.inf
    while c.sum() > len(x) - 2 * f:
        rows, weights = x[c > 0], c[c > 0]
        centre = mean(rows, weights)
        _, singular, directions = np.linalg.svd((rows - centre) * np.sqrt(weights / c.sum())[:, None], False)
        if singular[0] < least_variance:
            best, least_variance = centre, singular[0]
        t = ((rows - centre) @ directions[0]) ** 2
        if t.max() == 0:
            break
        c[c > 0] *= 1 - t / t.max()
    return best


def monna(x, f, trusted):
    return x[least(squared_distances(x)[int(trusted)], len(x) - f)].mean(axis=0)


def cge(x, f):
    return x[least(np.linalg.norm(x, axis=1), len(x) - f)].mean(axis=0)


def fltrust(x, own):
    x = x[np.linalg.norm(x, axis=1) > 0]
    directions = x / np.linalg.norm(x, axis=1, keepdims=True)
    trust = np.maximum(directions @ own, 0)
    return mean(directions, trust) * np.linalg.norm(own) if trust.any() else 0 * own


def arc(x, f):
    clipped = 2 * f * (len(x) - f) // len(x)
    return clip(x, np.sort(np.linalg.norm(x, axis=1))[-1 - clipped])


def nnm(x, f):
    return np.array([x[np.sort(least(row, len(x) - f))].mean(axis=0) for row in squared_distances(x)])


def bucketing(x, size, place):
    labels = np.random.default_rng((0, 0, place)).permutation(len(x)) // size  # seed, round, place in the strategy
    return np.array([x[labels == label].mean(axis=0) for label in np.unique(labels)])


def conforming_mean(x, f):
    norms = np.linalg.norm(x, axis=1)
    x = clip(x, sorted(norms)[-1 - f])
    usual = np.array([sorted(column)[-1 - f] for column in np.abs(x).T])
    reach = [(np.maximum(np.abs(row) - 8 * usual, 0) ** 2).sum() for row in x]
    return x[sorted(range(len(x)), key=lambda row: (reach[row], norms[row]))[: len(x) - f]].mean(axis=0)


def cosines(x):
    unit = np.array([row / (np.linalg.norm(row) or 1) for row in x])
    return unit @ unit.T


def flame(x, noise=0):
    """With a least size above half, HDBSCAN's one cluster is the first majority that single linkage forms."""
    assert not noise
    distances, groups = 1 - cosines(x), [{row} for row in range(len(x))]
    for first, second in sorted(combinations(range(len(x)), 2), key=distances.__getitem__):
        if max(map(len, groups)) <= len(x) // 2:
            joined = groups[first] | groups[second]
            groups = [joined if row in joined else group for row, group in enumerate(groups)]
    return clip(x, np.median(np.linalg.norm(x, axis=1)))[sorted(max(groups, key=len))].mean(axis=0)


def robust_rate(x, threshold):
    return np.array([1 if abs(sum(np.sign(column))) >= threshold else -1 for column in x.T])


def foolsgold_weights(sums):
    n, cs = len(sums), cosines(sums) - np.eye(len(sums))
    v = cs.max(axis=1)
    for i in range(n):
        for j in range(n):
            if v[j] > v[i]:
                cs[i, j] *= v[i] / v[j]
    alpha = np.clip(1 - cs.max(axis=1), 0, 1)
    alpha /= alpha.max()
    with np.errstate(divide="ignore"):
        return np.clip(np.log(alpha / (1 - alpha)) + 0.5, 0, 1)


def run(strategy, x):
    """A strategy's steps, one after another, with every f given as a count."""
    x = np.asarray(x, np.float64)
    for place, step in enumerate(strategy.steps):
        settings = step.model_dump(exclude_defaults=True) | (
            {"size": step.size, "place": place} if step.name == "bucketing" else {}
        )
        x = globals()[step.name](x, **settings)
    return x


def equalise(x):
    norms = np.linalg.norm(x, axis=1)
    return np.array([row * np.median(norms) / norm if norm else row for row, norm in zip(x, norms, strict=True)])


def anchored_mean(x, own):
    agreeing = [row * np.linalg.norm(own) / np.linalg.norm(row) for row in x if row @ own > 0]
    return np.mean([own, *agreeing], axis=0)


def _standard_scores(values, weights):
    def middle(values):
        return min(value for value in values if weights[values <= value].sum() > weights.sum() / 2)

    distances = np.abs(values - middle(values))
    return distances / max(1.35 * len(values) / max(len(values) - 2, 1) * middle(distances), 1e-3)


def screened_mean(x, memory=None):
    """`memory` is a dict that carries the past from call to call."""
    n, norms, past = len(x), np.linalg.norm(x, axis=1), dict(memory or {})
    units, usual, weights, rates = x / norms[:, None], median_low(norms), np.ones(n), np.full(n, 0.2)
    if past:
        rates = 0.9 * past["rates"] + 0.1 * ((x - past["deltas"]) @ past["move"] > 0)
        weights = np.clip(1 - (rates - max(median_low(rates), 0.25)) / 0.2, 1e-3, 1)
    crowding = np.array(
        [1 + sum(weights[j] * (units[i] @ units[j]) ** 2 for j in range(n) if j != i) for i in range(n)]
    )
    weights = weights * np.minimum(1, median_low(crowding) / crowding) ** 2
    axes = np.linalg.svd(units - units.mean(axis=0), full_matrices=False).Vh[: min(10, n // 2)]
    farthest = np.max([np.zeros(n), *(_standard_scores(units @ axis, weights) for axis in axes)], axis=0)
    inlying = np.clip(2 - farthest / max(median_low(farthest), 6), 0, 1)
    path = past["path"] / np.linalg.norm(past["path"]) if past else np.zeros(x.shape[1])
    weights = weights * inlying * np.clip(2 - _standard_scores(units @ path, weights) / 2, 0.2, 1)
    bounds = np.minimum(usual * np.maximum(1, 3 * weights**2), usual + 12 * median_low(np.abs(norms - usual)))
    weights = np.maximum(weights, 0.5 * np.clip((0.2 - rates) / 0.1, 0, 1))
    bounds[units @ path * median_low(units @ path) < 0] = usual
    clipped = units * np.minimum(norms, bounds)[:, None]
    along = clipped @ path
    centre = median_low(along)
    reach = 1.48 * median_low(np.abs(along - centre))
    move = mean(clipped + np.outer(along.clip(centre - reach, centre + reach) - along, path), weights)
    if memory is not None:
        memory.update(rates=rates, deltas=x, move=move, path=past.get("path", 0) + move)
    return move
