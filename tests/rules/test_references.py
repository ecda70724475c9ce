"""Every rule and chain equals its literal definition on seeded random input."""

import ml_dtypes
import numpy as np
import pytest
import references
from numpy.testing import assert_allclose

import fedmeld as fm
from fedmeld.kernels.threads import single_blas_thread

# Each rule's text, the clients it needs beyond 0 bad ones, those it needs for each bad one, and the most to try.
RULES = {
    "mean": (1, 0, 300),
    "median": (1, 0, 300),
    "trimmed_mean(f={f})": (1, 2, 300),
    "meamed(f={f})": (1, 2, 300),
    "krum(f={f})": (3, 2, 300),
    "multi_krum(f={f})": (3, 2, 300),
    "bulyan(f={f})": (3, 4, 45),
    "geometric_median": (1, 0, 150),
    "centered_clipping(radius=3)": (1, 0, 300),
    "centered_clipping(radius=3, steps=4)": (1, 0, 300),
    "mda(f={f})": (1, 2, 13),
    "smea(f={f})": (1, 2, 12),
    "caf(f={f})": (1, 2, 150),
    "monna(f={f}, trusted='0')": (1, 2, 300),
    "cge(f={f})": (1, 2, 300),
}
SHAPES = [(), (0,), (1,), (17,), (3, 0, 2), (5, 7), (2, 3, 4)]


def awkward(array, way):
    """The same values, lying in memory in some other way."""
    if way == 0:
        return np.array(array, order="F")
    if way == 1:
        return np.stack([array, array], axis=-1)[..., 0]
    if way == 2 and array.dtype.kind == "f":
        return array.astype(array.dtype.newbyteorder())
    unaligned = np.frombuffer(b"x" + array.tobytes(), array.dtype, offset=1)  # read-only too
    return unaligned.reshape(array.shape) if way == 3 else np.array(array)


def as_tensors(vector, rng):
    pieces = np.split(vector, np.cumsum([np.prod(shape, dtype=int) for shape in SHAPES])[:-1])
    return {
        f"t{k}": awkward(piece.reshape(shape), rng.integers(6))
        for k, (piece, shape) in enumerate(zip(pieces, SHAPES, strict=True))
    }


@pytest.mark.filterwarnings("ignore:The median of two")
@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("rule", RULES)
def test_rules_on_awkward_tensors(rule, dtype, rng):
    least, per_bad, most = RULES[rule]
    for count in [*range(least, 11), *rng.integers(11, most, 2), most]:
        if count == 2 and rule == "geometric_median":  # any point between the two is one
            continue
        f = rng.integers((count - least) // per_bad + 1) if per_bad else 0
        strategy = fm.Strategy.parse(rule.format(f=f))
        x = (rng.standard_normal((count, 78)) * rng.uniform(0.5, 2, (count, 1))).astype(dtype)
        base = rng.standard_normal(78).astype(dtype)
        merged = fm.aggregate([as_tensors(row, rng) for row in x], strategy, base=as_tensors(base, rng))
        assert [(array.shape, array.dtype) for array in merged.values()] == [(shape, dtype) for shape in SHAPES]
        expected = base.astype(float) + references.run(strategy, x.astype(float) - base.astype(float))
        slack = 2e-6 if rule == "geometric_median" else 1e-9
        found = np.concatenate([array.ravel() for array in merged.values()]).astype(float)
        assert_allclose(
            found, expected, rtol=float(ml_dtypes.finfo(dtype).eps), atol=slack + 1e-7 * (dtype == np.float16)
        )


@pytest.mark.parametrize(
    "rule", ["median", *(rule for rule in RULES if "{f}" in rule and rule[:3] not in ("sme", "caf"))]
)
def test_ties_go_to_the_first(rule, rng):
    strategy = fm.Strategy.parse(rule.format(f=2))
    for _ in range(30):
        x = rng.integers(-1, 2, (11, 3)).astype(np.float32)
        assert_allclose(fm.aggregate(x, strategy, base=0 * x[0]), references.run(strategy, x), atol=1e-7)


@pytest.mark.parametrize(
    ("rule", "shape"),
    [
        (rule, shape)
        for rule in RULES
        for shape in [(11, 150_001), (140, 9001), (520, 1100)]
        if shape[0] <= 2 * RULES[rule][2]
    ],
)
def test_rules_across_tiles_and_jobs(rule, shape, rng):
    x = (rng.standard_normal(shape) * rng.uniform(0.5, 2, (shape[0], 1))).astype(np.float32)
    strategy = fm.Strategy.parse(rule.format(f=shape[0] // 5))
    cuts = [5, 1030, shape[1] - 3]
    merged = fm.aggregate([np.split(row, cuts) for row in x], strategy, base=np.split(0 * x[0], cuts))
    with single_blas_thread():  # BLAS threads crawl on a busy machine
        if rule.startswith(("caf", "smea")):  # they commute with rotation, and their references are slow on long rows
            basis, short = np.linalg.qr(x.T.astype(np.float64))
            expected = basis @ references.run(strategy, short.T)
        else:
            expected = references.run(strategy, x)
    assert_allclose(np.concatenate(merged), expected, atol=1e-5)


FILTERS = ["clip(norm={norm})", "arc(f=1)", "nnm(f=1)", "bucketing(size=2)"]
CHAINS = [
    *FILTERS,
    *(f"{first}, {second}" for first in FILTERS for second in FILTERS),
    "arc(f=1), nnm(f=1), bucketing(size=2)",
]


@pytest.mark.parametrize("chain", CHAINS)
def test_chains_equal_their_steps_in_turn(chain, rng):
    for rule in RULES:
        if "bucketing" in chain and "monna" in rule:
            continue
        base = rng.standard_normal(40)
        x = rng.standard_normal((27, 40)) * rng.uniform(0.5, 2, (27, 1))
        strategy = fm.Strategy.parse(f"{chain.format(norm=7)}, {rule.format(f=1)}")
        if "cge" in rule and ("clip" in chain or "arc" in chain):  # clipped norms tie, up to rounding
            continue
        if rule[:4] in ("meam", "buly") and "nnm(f=1), bucketing" in chain:  # and so do midpoints of equal rows
            continue
        assert_allclose(
            fm.aggregate(base + x, strategy, base=base), base + references.run(strategy, x), atol=2e-6, err_msg=rule
        )


@pytest.mark.parametrize("chain", [*FILTERS, "arc(f=1), nnm(f=1)", "nnm(f=1), bucketing(size=2)"])
@pytest.mark.parametrize(
    "rule", ["mean", "trimmed_mean(f=2)", "multi_krum(f=2)", "centered_clipping(radius=90, steps=2)"]
)
def test_chains_in_float32_tiles(chain, rule, rng):
    base = rng.standard_normal(70_001).astype(np.float32)
    models = (base + rng.standard_normal((15, 70_001)) * rng.uniform(0.5, 2, (15, 1))).astype(np.float32)
    strategy = fm.Strategy.parse(f"{chain.format(norm=300)}, {rule}")
    expected = base + references.run(strategy, models.astype(float) - base)
    assert_allclose(fm.aggregate(models, strategy, base=base), expected, atol=5e-6)


def test_the_weighted_geometric_median(rng):
    for _ in range(10):
        x, weights = rng.standard_normal((9, 3)), rng.random(9) ** 3
        merged = fm.aggregate(x, "geometric_median(weighted=True)", weights=weights)
        assert_allclose(merged, references.geometric_median(x, weights), atol=1e-5)


@pytest.mark.parametrize("dimensions", [2, 3])
def test_the_geometric_median_converges_where_it_is_slow(dimensions, rng):
    for count in rng.integers(3, 12, 60):
        x = rng.standard_normal((count, dimensions))
        assert_allclose(fm.aggregate(x, "geometric_median"), references.geometric_median(x), atol=1e-5)


@pytest.mark.parametrize("rule", ["mda", "smea"])
@pytest.mark.parametrize("dimensions", [1, 2, 50])
def test_subset_searches_are_exact(rule, dimensions, rng):
    for _ in range(12):
        x, strategy = rng.standard_normal((12, dimensions)), fm.Strategy(f"{rule}(f={rng.integers(1, 6)})")
        assert_allclose(fm.aggregate(x, strategy), references.run(strategy, x), atol=1e-12)


def test_fltrust(rng):
    base, own, x = rng.standard_normal(30), rng.standard_normal(30), rng.standard_normal((9, 30))
    base[0] = 0
    x[0], x[1], x[2] = 0, 1e30 * own, np.eye(30)[0] * 1e-40 * np.sign(own[0])
    server = fm.Server(base, "fltrust", trusted_update=lambda model: model + own)
    report = server.step(list(base + x))
    assert_allclose(server.model, base + references.fltrust(x, own), atol=1e-12)
    assert report.influence["0"] == 0
    before = server.model
    server.step([before - own, before])
    assert_allclose(server.model, before, atol=0)


def test_centered_clipping_starts_from_the_last_round(rng):
    server, v = fm.Server(np.zeros(20), "centered_clipping(radius=2, steps=3)"), 0
    for _ in range(3):
        before, x = server.model, 3 + rng.standard_normal((7, 20))
        server.step(list(before + x))
        assert_allclose(server.model - before, v := references.centered_clipping(x, 2, 3, v), atol=1e-12)


def kept_weights(column, weights, f):
    """Each value's weight in a weighted trimmed mean, or in the weighted median if f is None."""
    order, kept = np.argsort(column, kind="stable"), np.zeros(len(column))
    if f is None:
        twice_above = 2 * np.cumsum(weights[order])
        middle = [np.argmax(twice_above >= weights.sum()), np.argmax(twice_above > weights.sum())]
        kept[order[middle]] = 1
    else:
        inner = order[f : len(column) - f]
        kept[inner] = weights[inner]
    return kept / kept.sum()


@pytest.mark.filterwarnings("ignore:The median of two")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("trims", [False, True])
def test_weighted_order_statistics_and_their_influence(trims, dtype, rng):
    for count in [*range(1, 19), 64, 131]:
        x = np.hstack([rng.integers(-2, 3, (count, 20)), rng.standard_normal((count, 17))]).astype(dtype)
        weights = rng.integers(0, 4, count) + np.eye(count)[0]
        f = int(rng.integers((np.count_nonzero(weights) + 1) // 2)) if trims else None
        kept = np.array([kept_weights(column, weights, f) for column in x.T]).T
        server = fm.Server(0 * x[0], fm.TrimmedMean(f=f, weighted=True) if trims else fm.Median(weighted=True))
        report = server.step(list(map(fm.Update, x, weights)))
        assert_allclose(server.model, (kept * x).sum(axis=0), rtol=np.finfo(dtype).eps, atol=1e-14)
        assert_allclose(list(report.influence.values()), kept.mean(axis=1), atol=1e-12)


def test_nnm_breaks_ties_to_the_first_across_bands(rng):
    x, strategy = rng.integers(-1, 2, (300, 4)).astype(float), fm.Strategy("nnm(f=100), mean")
    assert_allclose(fm.aggregate(x, strategy), references.run(strategy, x), atol=1e-12)


def test_nnm_before_a_distance_rule_with_more_clients_than_coordinates(rng):
    x, strategy = rng.standard_normal((300, 20)), fm.Strategy("nnm(f=60), multi_krum(f=60)")
    assert_allclose(fm.aggregate(x, strategy), references.run(strategy, x), atol=1e-9)


@pytest.mark.parametrize("scale", [1, 1e4, 3e38])
@pytest.mark.parametrize("strategy", ["geometric_median", "centered_clipping(radius=3, steps=3)"])
def test_iterative_rules_need_no_matrix_for_many_clients_of_a_small_model(strategy, scale, rng):
    x = rng.standard_normal((17_000, 3)).astype(np.float32)
    x[:5000] = scale
    merged = fm.aggregate(x, strategy, base=0 * x[0])
    if strategy == "geometric_median":  # there the unit vectors towards the updates cancel
        away = x.astype(float) - merged
        assert np.abs((away / np.linalg.norm(away, axis=1, keepdims=True)).mean(axis=0)).max() < 1e-6
    else:
        assert_allclose(merged, references.run(fm.Strategy(strategy), x.astype(float)), atol=1e-6)
