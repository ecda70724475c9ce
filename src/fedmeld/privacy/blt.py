"""Buffered linear Toeplitz matrices, whose inverse correlates noise over rounds. McMahan et al., 2024."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fedmeld.kernels import threads
from fedmeld.models.tensors import Array
from fedmeld.privacy.randomness import cipher_stream

BUFFERS = 3
MOST_ROUNDS = 100_000
_BLOCK = 32 * 1024


class BLT(NamedTuple):
    """The lower-triangular Toeplitz matrix C with c₀ = 1 and cₜ = Σⱼ ωⱼθⱼ^(t−1).

    With θ in [0, 1], ω ≥ 0 and Σω ≤ 1, c is never negative and never rises, which `sensitivity` relies on.
    """

    theta: tuple[float, ...]
    omega: tuple[float, ...]

    def sensitivity(self, rounds: int, separation: int, participations: int) -> float:
        """‖Cu‖ for u with that many ones, at 0, b, 2b, …: no client within those limits moves Cx further."""
        column = _column(np.array(self.theta), np.array(self.omega), rounds)
        laps = np.pad(column, (0, -rounds % separation)).reshape(-1, separation).cumsum(axis=0)
        laps[participations:] -= laps[:-participations].copy()
        return float(np.linalg.norm(laps.reshape(-1)[:rounds]))

    def error(self, rounds: int) -> float:
        """The root-mean-square of the running sums of C⁻¹z, for z of deviation 1."""
        # C⁻¹ is a BLT too, and the stream's transition matrix is similar to this symmetric one.
        root = np.sqrt(self.omega)
        decays, vectors = np.linalg.eigh(np.diag(self.theta) - np.outer(root, root))
        sums = _column(decays, -((root @ vectors) ** 2), rounds).cumsum()
        return math.sqrt(np.mean(np.cumsum(sums**2)))

    def advance(self, buffers: Array, key: int) -> Array:
        """The next row of C⁻¹z, for the z that the key gives. The buffers move on in place."""
        theta, omega = np.array(self.theta)[:, None], np.array(self.omega)[:, None]
        row = np.empty(buffers.shape[1])

        def fill(start: int) -> None:
            noise, held = row[start : start + _BLOCK], buffers[:, start : start + _BLOCK]
            cipher_stream(key, start).standard_normal(out=noise)
            noise -= (omega * held).sum(axis=0)
            held *= theta
            held += noise

        threads.run(fill, range(0, len(row), _BLOCK))
        return row


def _column(decays: Array, weights: Array, rounds: int) -> Array:
    return np.concatenate([[1.0], weights @ np.vander(decays, rounds - 1, increasing=True)])


@lru_cache(maxsize=16)
def best_blt(rounds: int, separation: int, participations: int) -> BLT:
    """The one whose running sums have the least error at a given ε."""
    from scipy.optimize import minimize
    from scipy.special import expit

    def candidate(free: Array) -> BLT:
        weights = np.exp(free[BUFFERS:])
        return BLT(tuple(expit(free[:BUFFERS]).tolist()), tuple((weights / (1 + weights.sum())).tolist()))

    def loss(free: Array) -> float:
        blt = candidate(free)
        return math.log(blt.sensitivity(rounds, separation, participations) * blt.error(rounds))

    # The best memories lie about evenly, on a log scale, between one round and the gap between a client's turns.
    memories = np.linspace(0, math.log(max(rounds / participations, 2)), BUFFERS)
    start = np.concatenate([memories, -memories / 2 - 0.5])
    return candidate(minimize(loss, start, method="L-BFGS-B", bounds=[(-20, 20)] * len(start)).x)
