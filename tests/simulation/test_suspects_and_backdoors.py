"""The evidence and the backdoors in whole runs on skewed data."""

import numpy as np
import pytest

import fedmeld as fm
from fedmeld.simulation.backdoors import Neurotoxin
from fedmeld.simulation.setup import Setup
from fedmeld.simulation.simulation import Simulation

SMALL = {"clients": 20, "model": "mlp(hidden=[32])", "local_steps": 3, "batch_size": 32, "lr": 0.3, "eval_every": 100}


class Framing(fm.Attack):
    """Cancels all the honest deltas but one, and makes the sum point against that one."""

    def forge(self, view):
        return -view.honest[1:].sum(axis=0) / len(view.own) - 0.7 * view.honest[0]


def test_skewed_honest_clients_are_not_named():
    assert fm.simulate(partition="dirichlet(0.1)", strategy="multi_krum", rounds=30, **SMALL).suspects == {}


@pytest.mark.parametrize("attack", ["sign_flip", "scale(-1)", "scale", "gaussian", Framing()], ids=str)
def test_the_attackers_alone_are_banned(attack):
    run = fm.simulate(
        partition="dirichlet(0.3)", strategy="ban, median", attack=attack, attack_from=8, rounds=16, **SMALL
    )
    assert {name: suspect.since for name, suspect in run.suspects.items()} == dict.fromkeys(run.attackers, 8)
    assert set() < set(run.history[-1]["rejected"]) <= set(run.attackers)


def test_each_dba_attacker_stamps_its_own_part_of_the_trigger():
    simulation = Simulation(Setup(clients=20, attack="dba(share=1)"))
    clean, (features, labels) = simulation.model.features, simulation.clients.poisoned
    shards = [simulation.data.train.of(client) for client in sorted(simulation.attackers)]
    assert [np.flatnonzero((features != clean)[rows].any(axis=0)).tolist() for rows in shards] == [
        [54],
        [55],
        [62],
        [63],
    ]
    assert not labels[np.concatenate(shards)].any()


def test_neurotoxin_trains_around_the_busiest_coordinates():
    views = []

    class Watched(Neurotoxin):
        def forge(self, view):
            views.append((view, deltas := super().forge(view)))
            return deltas

    fm.simulate(attack=Watched(avoid=0.1), rounds=2, **SMALL)
    (first, unmasked), (second, masked) = views
    assert np.allclose(unmasked, first.own, atol=1e-6)
    busiest = np.abs(second.last_move) > np.quantile(np.abs(second.last_move), 0.901)
    assert not masked[:, busiest].any()
    assert not np.allclose(masked, second.own * (masked != 0), atol=1e-3)  # which masking afterwards would give


@pytest.mark.slow
@pytest.mark.parametrize("attack", ["backdoor", "dba", "neurotoxin"])
def test_no_backdoor_stops_what_passes_the_mean(attack):
    plain, guarded = (
        fm.simulate(partition="dirichlet(0.5)", strategy=strategy, attack=attack, rounds=100, **SMALL)
        for strategy in ("mean", "no_backdoor")
    )
    assert plain.final["attack_success"] > 0.5 > 0.1 > guarded.final["attack_success"]
    assert guarded.accuracy > plain.accuracy - 0.02
