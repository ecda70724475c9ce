"""How good a model's outputs are. Each metric is NaN where the labels leave it undefined."""

import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fedmeld.errors import InvalidValueError, suggestion
from fedmeld.models.tensors import Array
from fedmeld.simulation.federation import Federation
from fedmeld.specs.base import simplified

Measure = Callable[[Array, Array], float]
"""Of labels and outputs: log-probabilities for each class, or predicted numbers."""

_UNEVEN = 1.5


def accuracy(labels: Array, outputs: Array) -> float:
    return np.count_nonzero(outputs.argmax(axis=1) == labels) / len(labels)


def _tallies(labels: Array, outputs: Array) -> list[Array]:
    """For each class: the rows that have it, are said to, and both."""
    said = outputs.argmax(axis=1)
    return [np.bincount(rows, minlength=outputs.shape[1]) for rows in (labels, said, labels[said == labels])]


def balanced_accuracy(labels: Array, outputs: Array) -> float:
    true, _, hits = _tallies(labels, outputs)
    return float(np.mean(hits[true > 0] / true[true > 0]))


def f1(labels: Array, outputs: Array) -> float:
    """The mean over classes, so that it does not matter which is called positive."""
    true, said, hits = _tallies(labels, outputs)
    return float(np.mean(2 * hits[true + said > 0] / (true + said)[true + said > 0]))


def auroc(labels: Array, outputs: Array) -> float:
    """The mean over classes of each against the rest."""
    areas = []
    for label in np.unique(labels):
        ours, rest = outputs[labels == label, label], np.sort(outputs[labels != label, label])
        if len(rest):
            areas.append((rest.searchsorted(ours, "left") + rest.searchsorted(ours, "right")).mean() / 2 / len(rest))
    return float(np.mean(areas)) if areas else math.nan


def rmse(labels: Array, outputs: Array) -> float:
    return math.sqrt(np.mean(np.square(outputs - labels)))


def log_probabilities(logits: Array) -> Array:
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    top = shifted.argmax(axis=1)[:, None]
    others = np.exp(shifted)
    np.put_along_axis(others, top, 0, axis=1)  # log1p keeps confident rows apart, which AUROC needs
    result: Array = shifted - np.log1p(others.sum(axis=1, keepdims=True))
    return result


class Metric(NamedTuple):
    name: str
    measure: Measure


METRICS: dict[str, Measure] = {f.__name__: f for f in (accuracy, balanced_accuracy, auroc, f1, rmse)}
SIGNS = dict.fromkeys(METRICS, 1) | {"rmse": -1, "loss": -1}
"""1 if higher is better, and -1 if lower is, for the names that have one meaning here."""


def metric_for(given: Any, data: Federation) -> Metric:
    if callable(given):
        return Metric(getattr(given, "__name__", "metric").strip("<>"), _wrapped(given, bool(data.classes)))
    if given is None and data.classes:
        counts = np.bincount(data.labels[data.train.rows])
        given = "balanced_accuracy" if counts.max() > _UNEVEN * counts[counts > 0].min() else "accuracy"
    name = {simplified(name): name for name in METRICS}.get(simplified(str(given or "rmse")))
    if name is None:
        raise InvalidValueError(f"metric must be one of {', '.join(METRICS)}.{suggestion(str(given), METRICS)}")
    if (name == "rmse") == bool(data.classes):
        found = f"{len(data.classes)} classes" if data.classes else "numbers"
        raise InvalidValueError(f"{name} does not suit labels that are {found}. Change the metric, or set task.")
    return Metric(name, METRICS[name])


def measured_sign(measure: Measure, data: Federation) -> int | None:
    """1 if right answers score higher than two kinds of wrong ones, -1 if lower, and None if that is unclear."""
    labels, classes = data.labels[data.train.rows[:: max(len(data.train.rows) // 500, 1)]], len(data.classes)
    answers: list[Array] = [
        labels,
        np.random.default_rng(0).permutation(labels),
        (labels + 1) % classes if classes else labels + data.spread,
    ]
    try:
        right, *wrong = (
            measure(labels, log_probabilities(5 * np.eye(classes)[said]) if classes else said) for said in answers
        )
    except (ValueError, ArithmeticError):
        return None
    signs = {
        int(np.sign(right - value))
        for value in wrong
        if not math.isnan(right - value) and not math.isclose(right, value, abs_tol=1e-9)
    }
    return signs.pop() if len(signs) == 1 else None


def _wrapped(function: Callable[[Array, Array], float], classifies: bool) -> Measure:
    """As scikit-learn's: it gets predictions, or probabilities if its second parameter's name asks for them."""
    second = "".join(list(inspect.signature(function).parameters)[1:2])

    def measure(labels: Array, outputs: Array) -> float:
        if classifies and ("score" in second or "prob" in second):
            return float(function(labels, np.exp(outputs[:, 1] if outputs.shape[1] == 2 else outputs)))
        return float(function(labels, outputs.argmax(axis=1) if classifies else outputs))

    return measure
