"""Lower bounds on ε from an attacker's scores, for canaries that were in a run and others that were not."""

import random
import secrets

import numpy as np
from scipy import optimize, stats

from fedmeld.privacy.correlated import Correlated
from fedmeld.privacy.mechanism import Gaussian

DELTA, DOUBT = 1e-5, 0.005


def _at_most(hits):
    """The Clopper-Pearson upper bound on a rate."""
    return stats.beta.ppf(1 - DOUBT, hits.sum() + 1, len(hits) - hits.sum()) if not hits.all() else 1.0


def any_mechanism(present, absent, threshold):
    return np.log(max(1 - DELTA - _at_most(present <= threshold), 1e-300) / _at_most(absent > threshold))


def gaussian_mechanism(present, absent, threshold):
    """Far tighter, for a mechanism whose trade-off between the two errors is a Gaussian's. Balle and Wang's δ(ε)."""
    mu = stats.norm.isf(_at_most(absent > threshold)) + stats.norm.isf(_at_most(present <= threshold))

    def excess(epsilon):
        return stats.norm.cdf(mu / 2 - epsilon / mu) - np.exp(epsilon) * stats.norm.cdf(-mu / 2 - epsilon / mu) - DELTA

    return optimize.brentq(excess, 0, 200) if mu > 0.01 else 0.0


def rig(monkeypatch, weakened_by=1):
    """Seed the operating system's keys, and perhaps add less noise than the ledger is told."""
    monkeypatch.setattr(secrets, "randbits", random.Random(0).getrandbits)
    for kind in Gaussian, Correlated:

        def weakened(self, deviation, *rest, honest=kind._normals):
            return honest(self, deviation / weakened_by, *rest)

        monkeypatch.setattr(kind, "_normals", weakened)
