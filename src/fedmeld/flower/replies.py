"""A client's reply in the one form that both interfaces are read into, and the mean of its metrics."""

from collections import Counter
from collections.abc import Mapping, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedmeld.errors import InvalidValueError
from fedmeld.flower.blobs import Blobs
from fedmeld.round.checks import MOST_METRICS, checked_weight
from fedmeld.round.metrics import averaged, numeric

LONGEST_NAME = 200
LONGEST_LIST = 100_000


@dataclass
class Reply:
    node: str | None
    """The transport's id, if it gives one."""
    original: Any = None
    """What the user's function for metrics is given."""
    model: Blobs = field(default_factory=list)
    weight: float = 0.0
    metrics: Mapping[str, Any] = field(default_factory=dict)
    notes: Mapping[str, Any] = field(default_factory=dict)
    """The keys of `protocol`."""
    loss: float | None = None
    fault: str | None = None
    """Why it cannot be used."""
    failed: bool = False
    """Whether Flower itself counts it as a failure."""

    def measure(self, weight: Any, metrics: Mapping[str, Any]) -> None:
        """Take the weight and metrics, or raise."""
        self.weight = checked_weight(weight)
        check_size(metrics, "metrics")
        if any(not isinstance(name, str) or len(name) > LONGEST_NAME for name in metrics):
            raise InvalidValueError(f"a metric's name must be text of at most {LONGEST_NAME} characters")
        if sum(len(value) for value in metrics.values() if isinstance(value, list)) > LONGEST_LIST:
            raise InvalidValueError(f"its lists of metrics are above the limit of {LONGEST_LIST} values")
        self.metrics = metrics


def check_size(items: Sized, kind: str) -> None:
    if len(items) > MOST_METRICS:
        raise InvalidValueError(f"it has more than the limit of {MOST_METRICS} {kind}")


def failure(node: str | None, cause: object) -> Reply:
    """A traceback says what went wrong at its end."""
    text = str(cause)
    return Reply(node, fault=f"it failed: {text if len(text) < 200 else '...' + text[-200:]!a}", failed=True)


def loss_in(metrics: Mapping[str, float]) -> float | None:
    """The Message interface has no field for it, and Flower's templates call it "eval_loss"."""
    return metrics.get("loss", next((value for name, value in metrics.items() if "loss" in name.lower()), None))


def mean_metrics(replies: Sequence[Reply]) -> dict[str, Any]:
    """Each metric's mean by weight, over the clients that give it as a finite number or a list of the usual length."""
    weights = {str(place): reply.weight for place, reply in enumerate(replies)}
    scalars = averaged({str(place): numeric(reply.metrics) for place, reply in enumerate(replies)}, weights)
    lists: dict[str, list[tuple[float, Any]]] = {}
    for reply in replies:
        for name, value in reply.metrics.items() if reply.weight else ():
            with suppress(TypeError, ValueError, OverflowError):
                if isinstance(value, list) and (row := np.array(value, float)).ndim == 1 and np.isfinite(row).all():
                    lists.setdefault(name, []).append((reply.weight, row))
    return {name: _mean_list(pairs) for name, pairs in lists.items()} | scalars


def _mean_list(pairs: Sequence[tuple[float, Any]]) -> Any:
    usual = Counter(len(row) for _, row in pairs).most_common(1)[0][0]
    weights, rows = zip(*(pair for pair in pairs if len(pair[1]) == usual), strict=True)
    return (np.divide(weights, sum(weights)) @ np.array(rows)).tolist()
