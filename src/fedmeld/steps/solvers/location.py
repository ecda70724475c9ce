"""Medians, and how far each value lies from them."""

import numpy as np

from fedmeld.models.tensors import Array


def lower_median(values: Array) -> float:
    """Of two middle values it takes the lower, so that half the values cannot raise it."""
    return float(np.sort(values)[(len(values) - 1) // 2])


def median_distance(values: Array) -> float:
    """From their median."""
    return lower_median(np.abs(values - lower_median(values)))


def standard_scores(columns: Array, weights: Array, least_spread: float) -> Array:
    """Each value's distance from its column's weighted median, in deviations as the median distance gives them."""
    distances = np.abs(columns - _weighted_medians(columns, weights))
    # The median distance of a few values is often small by chance.
    widening = 1.35 * len(columns) / max(len(columns) - 2, 1)
    scores: Array = distances / np.maximum(widening * _weighted_medians(distances, weights), least_spread)
    return scores


def _weighted_medians(columns: Array, weights: Array) -> Array:
    order, each = columns.argsort(axis=0), np.arange(columns.shape[1])
    reached = weights[order].cumsum(axis=0)
    medians: Array = columns[order[(2 * reached > reached[-1]).argmax(axis=0), each], each]
    return medians
