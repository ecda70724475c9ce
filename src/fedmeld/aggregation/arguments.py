"""Checking what `aggregate` is given, and naming the model at fault."""

import os
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping, Sequence, ValuesView
from itertools import repeat
from typing import Any

import numpy as np

from fedmeld.errors import InvalidValueError, MismatchError, StrategyError
from fedmeld.models.budget import HELD_BYTES, budget
from fedmeld.models.containers import Model, flatten, form_of, positions, rebuild
from fedmeld.models.disk import Spool
from fedmeld.models.tensors import is_torch
from fedmeld.rounds.screening import checked_weight
from fedmeld.strategy import Strategy

BASE = "the base"
PATHS = str, os.PathLike


def check_usable(strategy: Strategy, base: Model) -> None:
    for step in strategy.steps:
        if step.needs_callable or step is strategy.sampler or step in strategy.algorithms:
            lack = f"the callable {step.needs_callable}=" if step.needs_callable else "rounds"
            raise StrategyError(f"{step.name} needs {lack}, so it runs only in a Server.")
        if step.needs_base and base is None:
            raise StrategyError(
                f"{step.name} acts on deltas, so it needs the base model that the clients started from."
            )


def as_list(models: Any) -> list[Model]:
    if isinstance(models, list | tuple | deque | ValuesView):
        listed = list(models)
    elif isinstance(models, np.ndarray) or is_torch(models):
        listed = list(np.asarray(models) if isinstance(models, np.matrix) else models) if models.ndim else []
    elif isinstance(models, (*PATHS, Mapping, set)) or is_torch(models, "Module") or not isinstance(models, Iterable):
        raise InvalidValueError(f"models must be a list of models, not one {type(models).__name__}.")
    else:  # a generator may reuse its item's memory for the next
        listed = _copies(models)
    if not listed:
        raise InvalidValueError("There are no models to aggregate.")
    return listed


def _copies(models: Iterable[Model]) -> list[Model]:
    spool = Spool(min(HELD_BYTES, budget.get() // 4))
    copies: list[Model] = []
    for model in models:
        if not isinstance(model, PATHS):
            flat = each(flatten, [model], [str(len(copies))])[0]
            tensors = [spool.copy(tensor) for tensor in flat.tensors]
            # The result takes its form from the first container, which the generator may go on to change.
            blank = None if copies else rebuild(form_of(flat.container), repeat(np.empty(0)))
            model = flat._replace(tensors=tensors, source=tensors, container=blank)
        copies.append(model)
    return copies


def labels_of(models: Sequence[Model], names: Iterable[str] | None) -> Sequence[str]:
    if names is not None:
        labels = [str(name) for name in _one_each(names, len(models), "names")]
    elif isinstance(models[0], PATHS):
        labels = [str(model if isinstance(model, PATHS) else k) for k, model in enumerate(models)]
    else:
        return positions(len(models))
    if len(set(labels)) < len(labels):
        raise InvalidValueError(f"The model {Counter(labels).most_common(1)[0][0]!r} is given twice.")
    return labels


def checked_weights(weights: Iterable[float], labels: Sequence[str]) -> list[float]:
    checked = each(checked_weight, _one_each(weights, len(labels), "weights"), labels)
    if not any(checked):
        raise InvalidValueError("The weights sum to zero.")
    return checked


def listed_patterns(buffers: Any) -> list[str | int]:
    return list(buffers) if isinstance(buffers, Iterable) and not isinstance(buffers, str) else [buffers]


def _one_each(values: Any, count: int, what: str) -> list[Any]:
    values = values.tolist() if isinstance(values, np.ndarray) or is_torch(values) else values
    if isinstance(values, str | Mapping | set) or not isinstance(values, Iterable):
        raise InvalidValueError(f"{what} must be a list in the order of the models, not a {type(values).__name__}.")
    listed = list(values)
    if len(listed) != count:
        raise InvalidValueError(f"There are {count} models but {len(listed)} {what}.")
    return listed


def each[Result](function: Callable[[Any], Result], items: Sequence[Any], labels: Sequence[str]) -> list[Result]:
    """Apply the function to each model's item, and name the model in any error."""
    results: list[Result] = []
    try:
        for item in items:
            results.append(function(item))  # noqa: PERF401 (the count names the model)
    except InvalidValueError as error:
        label = labels[len(results)]
        subject = "The base model" if label is BASE else f"Model {label!r}"
        against = f" (compared with {labels[0]!r})" if isinstance(error, MismatchError) and results else ""
        raise type(error)(f"{subject}: {str(error).removesuffix('.')}{against}.") from error.__cause__
    return results
