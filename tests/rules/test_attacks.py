"""Robust rules under hostile updates, and the traps of working from a Gram matrix."""

import numpy as np
import pytest
import references
from numpy.testing import assert_allclose, assert_array_equal

import fedmeld as fm
from fedmeld.cohort.compiled.backend import COMPILED as passes

LARGEST = float(np.finfo(np.float32).max)
RULES = [
    "median", "geometric_median", "centered_clipping(steps=3)", "monna(f={f}, trusted='7')", "fltrust",
    *(f"{rule}(f={{f}})" for rule in ("trimmed_mean", "meamed", "krum", "multi_krum", "bulyan", "mda", "smea")),
    "caf(f={f})", "cge(f={f})", "robust", "few_sites", "equalise, caf(f={f})",
]  # fmt: skip
CHAINS = [
    "arc(f={f}), nnm(f={f}), trimmed_mean(f={f})", "nnm(f={f}), geometric_median", "nnm(f={f}), krum(f={f})",
    "bucketing, median", "bucketing, multi_krum(f={f})", "bucketing, geometric_median",
    "nnm(f={f}), bucketing, multi_krum(f={f})",
]  # fmt: skip
SIZES = [50, 30_000]  # float64 tiles, and float32 ones


def merged(strategy, models, base, own):
    server = fm.Server(base, strategy, trusted_update=lambda _: own)
    report = server.step(list(models))
    assert sum(report.influence.values()) == pytest.approx(1) or not any(report.influence.values())
    return server.model.astype(float)


def attacks(honest, rng):
    shape = (3, honest.shape[1])
    for scale in (1e-30, 3.0, 1e4, 1e12, 1e25, LARGEST):
        yield np.full(shape, scale)
        yield scale * rng.choice([-1.0, 1.0], shape)
        yield scale * np.array([[1.0], [-1.0], [1.0]]) * np.ones(shape)
    yield np.where(np.arange(shape[1]) == shape[1] - 1, LARGEST, honest[:3])
    yield np.repeat(honest[:1], 3, axis=0)
    yield np.array([[np.nan], [np.inf], [LARGEST]]) * np.ones(shape)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("strategy", RULES + CHAINS)
def test_the_result_stays_among_the_honest(strategy, size, rng):
    base = rng.standard_normal(size).astype(np.float32)
    honest = (base + 0.01 * (1 + rng.standard_normal((14, size)))).astype(np.float32)
    centre = honest.mean(axis=0, dtype=float)
    radius = np.linalg.norm(honest - centre, axis=1).max()
    for turn, bad in enumerate(attacks(honest, rng)):
        models = np.insert(honest, [0, 0, 0] if turn % 2 else [1, 9, 14], bad.astype(np.float32), axis=0)
        result = merged(strategy.format(f=3), models, base, honest[5])
        assert np.linalg.norm(result - centre) <= 1.5 * radius, turn


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("f", [0, 2])
@pytest.mark.parametrize("strategy", RULES + CHAINS)
def test_identical_updates_and_zero_deltas(strategy, f, size, rng):
    base, moved = rng.standard_normal((2, size)).astype(np.float32)
    assert_array_equal(
        merged(strategy.format(f=f), [base] * 13, base, base if strategy == "few_sites" else moved), base
    )
    assert_allclose(merged(strategy.format(f=f), [moved] * 13, base, moved), moved, atol=5e-7)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("attacker", [1e3, 1e19, LARGEST])
@pytest.mark.parametrize(("weights", "move", "spread"), [(1, 0, 1e-3), (1, 10, 1e-3), (0, 0, 1e-24), (0, 0, 1e21)])
def test_krum_survives_cancellation_overflow_and_underflow(weights, move, spread, attacker, size, rng):
    base = (weights * rng.standard_normal(size)).astype(np.float32)
    honest = base + move * rng.standard_normal(size) + spread * rng.standard_normal((9, size))
    for place in (0, 4, 9):
        models = np.insert(honest, [place] * 2, attacker, axis=0).astype(np.float32)
        assert_array_equal(fm.aggregate(models, "krum(f=2)", base=base), references.krum(models.astype(float), 2))
        expected = references.multi_krum(models.astype(float), 2, 4)
        assert_allclose(fm.aggregate(models, "multi_krum(f=2, m=4)"), expected, rtol=1e-7, atol=1e-9 * spread)


@pytest.mark.parametrize("payload", [1e3, 1e15, LARGEST])
def test_an_attacker_cannot_become_the_centre_by_knowing_the_sample(payload, rng, monkeypatch):
    models = rng.standard_normal((11, 40_000)).astype(np.float32)
    models[3] = np.median(models, axis=0)
    models[3, :100] = payload  # where the sample does not look
    grams, gram = [], passes.gram
    monkeypatch.setattr(passes, "gram", lambda *given: grams.append(given) or gram(*given))
    assert_array_equal(fm.aggregate(models, "krum(f=1)"), references.krum(models.astype(float), 1))
    assert len(grams) > 1


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("rule", ["multi_krum(f=2)", "geometric_median", "mda(f=2)", "caf(f=2)"])
def test_attackers_that_cancel_in_a_bucket_hide_nothing(rule, size, rng):
    models = (5 + 0.01 * rng.standard_normal((16, size))).astype(np.float32)
    pair = np.flatnonzero(np.random.default_rng((0, 0, 0)).permutation(16) // 2 == 3)
    models[pair, : size // 2] = [[1e30], [-1e30]]
    models[pair, size // 2 :] = 1e6
    result = fm.aggregate(models, f"bucketing(size=2), {rule}", base=np.full(size, 5, np.float32))
    assert np.abs(result - 5).max() < 0.05


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("strategy", ["geometric_median", "caf(f=2)", "smea(f=2)", "nnm(f=2), trimmed_mean(f=2)"])
def test_a_huge_attacker_costs_no_precision(strategy, size, rng):
    models = (100 + rng.standard_normal((11, size)) * rng.uniform(0.5, 2, (11, 1))).astype(np.float32)
    models[0], models[6] = 3e38, -2e38
    # Past a point the attackers' distance no longer matters, and the reference itself can cope.
    nearer = np.where(np.abs(models) > 1e30, models.astype(float) / 1e28, models)
    assert_allclose(fm.aggregate(models, strategy), references.run(fm.Strategy(strategy), nearer), atol=3e-5)


@pytest.mark.parametrize("strategy", ["krum", "nnm, median", "bulyan", "caf"])
def test_too_many_clients_for_a_matrix_are_refused(strategy):
    with pytest.raises(fm.RoundError, match=r"limit is 16,384\. Put bucketing\(size=2\)"):
        fm.aggregate(np.zeros((16_385, 1)), strategy, base=[0.0])


def test_bucketing_lifts_that_limit(rng):
    assert abs(fm.aggregate(rng.standard_normal((20_000, 1)), "bucketing(50), multi_krum(f=20)")) < 0.05


def test_subset_searches_past_their_limits_are_refused(rng, monkeypatch):
    with pytest.raises(fm.RoundError, match=r"limit is 1,000,000 subsets\. Put bucketing"):
        fm.aggregate(rng.random((50, 3)), "smea(f=12)")
    monkeypatch.setattr("fedmeld.steps.solvers.cover.MOST_VISITS", 100)
    with pytest.raises(fm.RoundError, match=r"limit of 100 steps\. Put bucketing"):
        fm.aggregate(rng.random((50, 300)), "mda(f=12)")
