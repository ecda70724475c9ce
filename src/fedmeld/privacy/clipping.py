"""Bounding the length of deltas."""

import math

import numpy as np

from fedmeld.models.tensors import Array


def clip_factors(norms: Array, bound: float | Array) -> Array:
    """min(1, bound / norm), and 1 for a zero delta."""
    factors: Array = np.divide(bound, norms, out=np.ones(len(norms)), where=norms > bound)
    return factors


def adapted(bound: float, unclipped_share: float, quantile: float) -> Array:
    """One step of a bound towards a quantile of the norms. Andrew et al., 2021."""
    return np.array(bound * math.exp(-0.2 * (unclipped_share - quantile)))
