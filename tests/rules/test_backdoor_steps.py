"""The steps against backdoors equal their papers' definitions."""

import numpy as np
import pytest
import references
from numpy.testing import assert_allclose

import fedmeld as fm


def merged(x, strategy):
    base = np.linspace(1, 2, x.shape[1])
    return fm.aggregate(list(base + x), strategy, base=base) - base


def moved(server, x, names):
    before = server.model
    server.step([fm.Update(delta=row, client=name) for row, name in zip(x, names, strict=True)])
    return server.model - before


@pytest.mark.parametrize(("count", "f", "size"), [(1, 0, 5), (3, 1, 5), (9, 2, 40), (20, 6, 20_000)])
def test_conforming_mean(count, f, size, rng):
    x = rng.standard_t(2, (count, size))
    assert_allclose(merged(x, f"conforming_mean({f})"), references.conforming_mean(x, f), atol=1e-9)


@pytest.mark.parametrize("count", [1, 2, 3, 4, 7, 20, 41])
def test_flame_without_noise(count, rng):
    for _ in range(5):
        x = (rng.normal(size=(count, 30)) + rng.normal(size=(3, 30))[rng.integers(3, size=count)]) * 3
        x *= rng.uniform(0.2, 5, (count, 1))
        assert_allclose(merged(x, "flame(0)"), references.flame(x), atol=1e-9)


def test_flames_noise_follows_the_median_norm(rng):
    x = rng.normal(size=(5, 20_000)) * np.array([[1], [2], [3], [4], [500]])
    noise = merged(x, "flame(0.01)") - merged(x, "flame(0)")
    assert noise.std() == pytest.approx(0.01 * np.linalg.norm(x[2]), rel=0.03)


@pytest.mark.parametrize("strategy", ["flame(0)", "foolsgold"])
def test_equal_updates_come_out_as_they_are(strategy):
    assert_allclose(moved(fm.Server(np.zeros(4), strategy), np.ones((5, 4)), "abcde"), 1)


@pytest.mark.parametrize("rule", ["mean", "median"])
@pytest.mark.parametrize(("text", "threshold"), [("rlr", 3), ("rlr(1)", 1), ("rlr(6)", 6)])
def test_rlr_reverses_the_rules_result(text, threshold, rule, rng):
    x = rng.normal(0.3, 1, (11, 20_000)) * (rng.random((11, 20_000)) < 0.8)
    expected = references.robust_rate(x, threshold) * getattr(references, rule)(x)
    assert_allclose(merged(x, f"{text}, {rule}"), expected, atol=1e-12)


def test_rlr_refuses_to_reverse_everything(rng):
    with pytest.raises(fm.RoundError, match="every coordinate"):
        merged(rng.normal(size=(3, 5)), "rlr(4)")


@pytest.mark.parametrize(("size", "slack"), [(50, 1e-9), (30_000, 0.1)])
def test_foolsgold_goes_by_each_clients_past(size, slack, rng):
    """Clients come and go, and the larger model is sketched."""
    aims = rng.normal(size=(9, size))
    aims[1] += aims[0]
    aims[6:] = aims[6]
    server, sums = fm.Server(np.zeros(size), "foolsgold"), np.zeros((9, size))
    for _ in range(6):
        present = rng.permutation(9)[:8]
        x = aims[present] + rng.normal(size=(8, size))
        sums[present] += x
        expected = references.mean(x, references.foolsgold_weights(sums[present]))
        assert np.linalg.norm(moved(server, x, present.tolist()) - expected) < slack * np.linalg.norm(expected)
    assert {server.last_record["influence"].get(name, 0) for name in "678"} == {0}
