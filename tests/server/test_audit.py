"""Canaries: each pushes far beyond the clip along an axis of its own, so every coordinate is one trial."""

import audit
import numpy as np
import pytest
from scipy.linalg import toeplitz

import fedmeld as fm
from fedmeld.privacy.blt import best_blt

pytestmark = pytest.mark.filterwarnings("ignore:With .* clients a round")
CANARIES, CLIP = 800, 3.0
NAMES = [str(k) for k in range(CANARIES)]


def released_sums(strategy, rounds, size=CANARIES, arrive=list):
    """Each round's noisy sum in units of the clip, and the ε claimed. The second half of the axes has no canary."""
    server, sums = fm.Server(np.zeros(2 * CANARIES), strategy), []
    pushes = 50 * CLIP * np.eye(CANARIES, 2 * CANARIES)
    for _ in range(rounds):
        before = server.model
        server.step(arrive([fm.Update(delta=pushes[int(k)], weight=1e6, client=k) for k in server.select(NAMES)]))
        sums.append((server.model - before) * size / CLIP)
    return np.array(sums), server.epsilon(audit.DELTA)


def independent(arrive=list):
    sums, claim = released_sums(f"private_mean({CLIP}, 1.5)", 2, arrive=arrive)
    return audit.gaussian_mechanism(*np.split(sums.mean(axis=0), 2), 0.5), claim


def streamed():
    return independent(iter)


def adaptive():
    sums, claim = released_sums(f"private_mean({CLIP}, 1, quantile=0.5)", 1)
    return audit.gaussian_mechanism(*np.split(sums[0], 2), 0.5), claim


def sampled():
    sums, claim = released_sums(f"poisson(0.1), private_mean({CLIP}, 1)", 4, CANARIES / 10)
    return audit.any_mechanism(*np.split(sums.max(axis=0), 2), 0.6), claim


def correlated():
    """The attacker knows C, and so undoes the correlation."""
    sums, claim = released_sums(f"private_mean({CLIP}, 1, noise='blt', rounds=12, min_separation=6)", 12)
    theta, omega = map(np.array, best_blt(12, 6, 2))
    matrix = np.tril(toeplitz([1, *(omega @ theta**t for t in range(11))]))
    signal = matrix @ (np.arange(12) % 6 == 0)
    return audit.gaussian_mechanism(*np.split(signal @ matrix @ sums / (signal @ signal), 2), 0.5), claim


@pytest.mark.parametrize(
    ("mechanism", "weakened_by"),
    [(independent, 1.5), (streamed, 1.5), (adaptive, 1.5), (correlated, 1.5), (sampled, 8)],
)
@pytest.mark.slow
def test_the_measured_epsilon_is_under_the_claim_until_the_noise_is_weakened(mechanism, weakened_by, monkeypatch):
    audit.rig(monkeypatch)
    measured, claim = mechanism()
    audit.rig(monkeypatch, weakened_by)
    weakened, _ = mechanism()
    print(f"{mechanism.__name__}: claimed {claim:.2f}, measured {measured:.2f}, weakened {weakened:.2f}")
    assert (0 if mechanism is sampled else claim / 2) <= max(measured, 0) < claim < weakened


@pytest.mark.parametrize(("clients", "spread"), [(10, 2), (100, 5)])
def test_the_count_of_unclipped_deltas_has_its_noise_and_a_zero_delta_counts_as_silence(clients, spread, monkeypatch):
    audit.rig(monkeypatch)
    privacy, counts = fm.PrivateMean(1, 2, quantile=0.5).privacy(1), []
    for _ in range(1500):
        factors = privacy.clip_factors(np.array([0, 0, 0, 0.5, 0.5, 0.5, 9]), state := {})
        privacy.noise(factors, clients, 1, state, 0, None)
        counts.append(-np.log(state["bound"]) / 0.2 * clients)
    assert (np.mean(counts), np.std(counts)) == pytest.approx((1, spread), abs=0.07 * spread)


def test_without_noise_the_bound_follows_the_papers_rule_exactly():
    server = fm.Server(np.zeros(1), "private_mean(2, 0, quantile=0.3)")
    server.step([np.array([value]) for value in (1.0, 2, 2, 9, np.nan)])
    before = server.model
    server.step([before + 100])
    assert server.model - before == pytest.approx(2 * np.exp(-0.2 * (0.5 + (1.5 - 0.5) / 5 - 0.3)))


def test_repeatable_noise_differs_by_seed_round_and_purpose_and_keys_are_128_bits(monkeypatch):
    audit.rig(monkeypatch)
    cases = [(seed, purpose, round) for seed in (0, 1) for purpose in ("noise", "count") for round in range(9)]
    seeded = {fm.PrivateMean(1, insecure_noise_seed=seed).privacy(1).secret(*rest) for seed, *rest in cases}
    secret = {fm.PrivateMean(1).privacy(1).secret("noise", 0) for _ in cases}
    assert [(len(keys), max(keys).bit_length()) for keys in (seeded, secret)] == [(36, 128)] * 2
