"""The numbers that clients report beside their models."""

import math
import numbers
from collections.abc import Mapping
from contextlib import suppress
from typing import Any


def numeric(metrics: Any) -> dict[str, float]:
    """The metrics that are finite numbers, 0-d tensors included."""
    found = {}
    for name, value in metrics.items() if isinstance(metrics, Mapping) else ():
        if isinstance(value, numbers.Real) or getattr(value, "shape", None) == ():
            with suppress(TypeError, ValueError, OverflowError):
                if math.isfinite(number := float(value.item() if hasattr(value, "item") else value)):
                    found[str(name)] = number
    return found


def averaged(metrics: Mapping[str, Mapping[str, float]], weights: Mapping[str, float]) -> dict[str, float]:
    """Each metric's mean over the clients that reported it."""
    reports: dict[str, list[tuple[float, float]]] = {}
    for client, weight in weights.items():
        for name, value in metrics.get(client, {}).items() if weight else ():
            reports.setdefault(name, []).append((weight, value))
    totals = {name: math.fsum(weight for weight, _ in pairs) for name, pairs in reports.items()}
    means = {name: sum(weight / totals[name] * value for weight, value in pairs) for name, pairs in reports.items()}
    return numeric(means)
