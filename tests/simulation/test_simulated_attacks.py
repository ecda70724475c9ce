"""Each attack against its formula, and against real strategies."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.stats import norm

import fedmeld as fm
from fedmeld.simulation.attacks import Attack, View
from fedmeld.simulation.running import Runner
from fedmeld.simulation.setup import Setup
from fedmeld.simulation.simulation import Simulation
from fedmeld.specs.text import one

HONEST, OWN = np.split(np.random.default_rng(0).normal(0.3, 1, (20, 2000)), [16])
MEAN, DEVIATION = HONEST.mean(axis=0), HONEST.std(axis=0)


MOVED = np.random.default_rng(2).normal(size=2000)


def forged(text, probe=None):
    view = View(HONEST, OWN, np.random.default_rng(1), probe, MOVED + 1, np.ones(2000), [slice(500), slice(500, 2000)])
    return np.broadcast_to(one(text, Attack).forge(view), OWN.shape)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("sign_flip", -MEAN),
        ("ipm(3)", -3 * MEAN),
        ("alie", MEAN - norm.ppf((20 - 4 - 7) / (20 - 4)) * DEVIATION),
        ("alie(1.5)", MEAN - 1.5 * DEVIATION),
        ("mimic", HONEST[0]),
        ("scale(-7)", -7 * OWN),
        ("backdoor(boost=3)", 3 * OWN),
    ],
)
def test_formulas(text, expected):
    np.testing.assert_allclose(forged(text), np.broadcast_to(expected, OWN.shape))


def test_random_attacks():
    assert (forged("gaussian(3)").mean(), forged("gaussian(3)").std()) == pytest.approx((0, 3), abs=0.1)
    assert not np.isfinite(forged("non_finite")).all(axis=1).any()
    low, high, fang = HONEST.min(axis=0), HONEST.max(axis=0), forged("fang")
    below = (np.minimum(low * 2, low / 2) <= fang) & (fang <= low)
    above = (high <= fang) & (fang <= np.maximum(high * 2, high / 2))
    assert np.where(MEAN > 0, below, above).all()


def test_min_max_goes_exactly_to_the_honest_diameter():
    delta = forged("min_max")[:1]
    assert cdist(delta, HONEST).max() == pytest.approx(cdist(HONEST, HONEST).max())
    assert np.ptp((MEAN - delta) / DEVIATION) < 1e-9 < ((MEAN - delta) / DEVIATION).min()


@pytest.mark.parametrize(("scope", "size"), [("model", 2000), ("first_layer", 500)])
@pytest.mark.parametrize("start", ["mean", "copies"])
def test_undo_pushes_back_as_hard_as_the_strategy_allows(start, scope, size):
    back = -MOVED * (np.arange(2000) < size) / np.linalg.norm(MOVED[:size])
    origin = MEAN if start == "mean" else HONEST[np.argsort(HONEST @ back)[:-5:-1]]
    length = np.median(np.linalg.norm(HONEST, axis=1))

    def drops_the_blatant(deltas):
        return np.atleast_2d(deltas).mean(axis=0) * ((deltas - origin) @ back < 3 * length).all()

    sent = forged(f"undo({start!r}, {scope!r})", drops_the_blatant)
    np.testing.assert_allclose(sent, np.broadcast_to(origin + 2.8 * length * back, OWN.shape), atol=1e-9)


@pytest.mark.parametrize("cover", ["noise", "own", "copies"])
@pytest.mark.parametrize("aim", ["mean", "units"])
def test_a_disguised_push_avoids_the_path(cover, aim):
    probed = []
    sent = forged(f"disguised({cover!r}, {aim!r})", lambda deltas: probed.append(deltas) or deltas.mean(axis=0))
    push = (sent - probed[0])[0]
    aimed = -MEAN if aim == "mean" else -1.0 * (np.arange(2000) < 500)
    assert abs(push @ MOVED) < 1e-6
    assert push @ aimed > 0.99 * np.linalg.norm(push) * np.linalg.norm(aimed)
    assert cdist(sent, sent)[0, 1:].min() > 30


def weights(**settings):
    return np.concatenate([a.ravel() for a in fm.simulate(model="linear", clients=5, **settings).model.values()])


@pytest.mark.parametrize("attack", ["sign_flip", "label_flip"])
def test_attackers_are_honest_outside_their_rounds(attack):
    assert np.array_equal(weights(attack=attack, attack_from=3, rounds=2), weights(rounds=2))
    once = weights(attack=attack, attack_from=3, attack_until=3, rounds=4)
    assert not np.array_equal(once, weights(rounds=4))
    assert not np.array_equal(once, weights(attack=attack, attack_from=3, rounds=4))
    with pytest.raises(ValueError, match="attack_until=2 is before attack_from=3"):
        weights(attack=attack, attack_from=3, attack_until=2)


class Echo(fm.Attack):
    looks_back = True

    def forge(self, view):
        return view.last_move


def test_an_attack_sees_the_last_move_and_the_layers(monkeypatch):
    simulation, views = Simulation(Setup(attack="echo", attack_from=2, rounds=3, model="mlp([8])")), []
    monkeypatch.setattr(Echo, "forge", lambda _, view: views.append(view) or view.own)
    Runner(simulation).run()
    np.testing.assert_array_equal(views[0].last_move, views[0].model - views[0].initial)
    np.testing.assert_array_equal(views[1].last_move, views[1].model - views[0].model)
    assert views[0].layers == [slice(0, 65 * 8), slice(65 * 8, 65 * 8 + 90)]


@pytest.mark.parametrize("attack", ["echo", "undo"])
def test_an_attack_that_uses_the_past_resumes_with_the_same_bits(attack, tmp_path):
    weights(attack=attack, rounds=2, checkpoints=tmp_path)
    resumed = weights(attack=attack, rounds=4, checkpoints=tmp_path, resume=True)
    assert np.array_equal(resumed, weights(attack=attack, rounds=4))


class Harmless(fm.Attack):
    def forge(self, view):
        return view.mean


@pytest.mark.parametrize("attack", ["ipm", "alie"])
@pytest.mark.parametrize("strategy", ["krum", "trimmed_mean", "centered_clipping, adam", "robust", "bucketing, median"])
def test_a_search_displaces_at_least_as_far_and_leaves_the_state_alone(strategy, attack):
    def result(attack):
        simulation = Simulation(Setup(strategy=strategy, attack=attack, partition="dirichlet"))
        server, updates = Runner(simulation).server, simulation.replies().updates
        unprobed = simulation.new_server()
        for each in (server, unprobed):
            each.step(updates)
        assert np.array_equal(simulation.model.vector(server.model), simulation.model.vector(unprobed.model))
        return simulation.model.vector(server.model)

    fixed, searched = (np.linalg.norm(result(text) - result(Harmless())) for text in (attack, f"searched_{attack}"))
    assert searched >= fixed * (1 - 1e-5)
    assert searched > 0


@pytest.mark.filterwarnings("ignore:The run diverged")
@pytest.mark.parametrize("attack", ["scale", "gaussian", "ipm(10)"])
def test_strong_attacks_break_the_mean_but_not_the_preset(attack):
    mean, robust = (fm.simulate(strategy=s, attack=attack, rounds=20, lr=0.2).accuracy for s in ("mean", "robust"))
    assert mean < 0.65 < 0.88 < robust


def test_poisoned_data():
    flipped = Simulation(Setup(attack="label_flip", attackers=["3"]))
    labels = flipped.clients.poisoned[1]
    changed = np.flatnonzero(labels != flipped.data.labels)
    assert sorted(changed) == sorted(flipped.data.train.of(3))
    assert set(labels[changed] + flipped.data.labels[changed]) == {9}
    harmless, backdoor = (fm.simulate(attack=f"backdoor(share={s}, boost=3)", lr=0.3, rounds=30) for s in (0, 0.5))
    assert harmless.final["attack_success"] < 0.2 < 0.8 < backdoor.final["attack_success"]
    assert backdoor.accuracy > 0.8
