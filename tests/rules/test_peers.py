"""Agreement with ByzFL and Flower, wherever their definitions are the papers'."""

import numpy as np
import peers
import pytest
from flwr.server.strategy import aggregate as flower
from numpy.testing import assert_allclose

import fedmeld as fm

byzfl = peers.byzfl()


def results(x):
    return [([row], 1) for row in x]


PEERS = {
    "mean": lambda x: flower.aggregate(results(x))[0],
    "median": lambda x: flower.aggregate_median(results(x))[0],
    "krum(f=3)": lambda x: flower.aggregate_krum(results(x), 3, 0)[0],
    "multi_krum(f=3, m=7)": lambda x: flower.aggregate_krum(results(x), 3, 7)[0],
    "bulyan(f=3)": lambda x: flower.aggregate_bulyan(results(x), 3, flower.aggregate_krum, to_keep=0)[0],
    "trimmed_mean(f=3)": byzfl.TrMean(3),
    "meamed(f=3)": byzfl.Meamed(3),
    "mda(f=3)": byzfl.MDA(3),
    "monna(f=3, trusted=2)": byzfl.MoNNA(3, 2),
    "geometric_median": byzfl.GeometricMedian(nu=1e-12, T=2000),
    "centered_clipping(radius=2, steps=3)": lambda x: byzfl.CenteredClipping(L=3, tau=2.0)(x),
    "clip(norm=5), median": lambda x: byzfl.Median()(byzfl.Clipping(5.0)(x)),
    "arc(f=3), mean": lambda x: byzfl.Average()(byzfl.ARC(3)(x)),
    "nnm(f=3), trimmed_mean(f=3)": lambda x: byzfl.TrMean(3)(byzfl.NNM(3)(x)),
    "bucketing(size=2), mean": lambda x: byzfl.Average()(byzfl.Bucketing(2)(x)),
}


@pytest.mark.parametrize("strategy", PEERS)
def test_equals_the_peer(strategy, rng):
    for _ in range(3):
        x = rng.standard_normal((16, 30)) * rng.uniform(0.5, 2, (16, 1))
        assert_allclose(fm.aggregate(x, strategy, base=np.zeros(30)), PEERS[strategy](x.copy()), atol=1e-6)
