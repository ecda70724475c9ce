"""One merge, with no state: `aggregate`."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fedmeld.errors import InvalidValueError, MismatchError, StrategyError, warn
from fedmeld.models.containers import Model, detached, flatten, form_of, positions, rebuild
from fedmeld.models.layout import Layout, common_dtypes, dtypes_of
from fedmeld.models.tensors import is_torch
from fedmeld.rounds.round import Outcome, Round
from fedmeld.rounds.screening import Entry, check_distinct_memory, check_private_layout, checked_seed, checked_weight
from fedmeld.strategy import Strategy, StrategyLike

Result = TypeVar("Result")

_BASE = "the base"


class Merged(NamedTuple):
    model: Model
    outcome: Outcome
    left_out: dict[str, str]


def aggregate(
    models: Iterable[Model],
    strategy: StrategyLike = "mean",
    *,
    weights: Iterable[float] | None = None,
    base: Model = None,
    names: Iterable[str] | None = None,
    buffers: Iterable[str | int] = (),
    seed: int = 0,
) -> Model:
    """Merge models into one with the same container, key order, shapes and dtypes.

    A model that holds NaN or infinity is left out with a warning. Any other flaw is an error.

    Args:
        models: Arrays, lists or (nested) dicts of arrays, torch modules or paths; or one (n, d) array.
        strategy: A `Strategy`, one step, or their text.
        weights: One for each model. Robust rules ignore them unless they say `weighted=True`.
        base: The global model that the clients started from. Clipping, privacy and optimisers need it.
        names: What to call the models in messages and steps; by default their paths or positions.
        buffers: Shell patterns or indices of statistics, beyond BatchNorm's, to keep out of the strategy.
        seed: For steps that draw at random. It has no effect on privacy noise.
    """
    merged = merge(models, strategy, weights=weights, base=base, names=names, buffers=buffers, seed=seed)
    for name, reason in merged.left_out.items():
        warn(f"Left out model {name!r}: {reason}.")
    return merged.model


def merge(
    models: Iterable[Model],
    strategy: StrategyLike,
    *,
    weights: Iterable[float] | None = None,
    base: Model = None,
    names: Iterable[str] | None = None,
    buffers: Iterable[str | int] = (),
    seed: int = 0,
) -> Merged:
    """As `aggregate`, but returns what happened instead of warning."""
    strategy = Strategy.of(strategy)
    _check_usable(strategy, base)
    models = _listed(models)
    labels = _labels(models, names)
    shares = [1.0] * len(models) if weights is None else _weights(weights, labels)
    flats = _each(flatten, models, labels)
    origin = None if base is None else _each(flatten, [base], [_BASE])[0]

    first = flats[0]._replace(buffers=flats[0].buffers | origin.buffers) if origin else flats[0]
    layout = _each(lambda model: Layout.of(model, buffers), [first], labels)[0]
    tensors = [flat.tensors for flat in flats]
    if not layout.is_exactly(flats):
        tensors = _each(layout.arrange, flats, labels)
        layout = Layout.of(first, buffers, common_dtypes(set(map(dtypes_of, tensors))))
        _each(layout.check_dtypes, tensors, labels)
    check_distinct_memory(labels, flats)
    check_private_layout(strategy, layout)

    start = _each(layout.conform, [origin], [_BASE])[0] if origin else None
    round = Round(strategy, layout, start, seed=checked_seed(seed), remembers=False)
    round.check_names(labels)
    outcome = round.merge(list(map(Entry, labels, tensors, shares)), len(models), measure=False)
    return Merged(rebuild(form_of(flats[0].container), outcome.tensors), outcome, round.rejected)


def _check_usable(strategy: Strategy, base: Model) -> None:
    for step in strategy.steps:
        if step.needs_callable or step is strategy.sampler or step in strategy.algorithms:
            lack = f"the callable {step.needs_callable}=" if step.needs_callable else "rounds"
            raise StrategyError(f"{step.name} needs {lack}, so it runs only in a Server.")
        if step.needs_base and base is None:
            raise StrategyError(
                f"{step.name} acts on deltas, so it needs the base model that the clients started from."
            )


def _listed(models: Any) -> list[Model]:
    if isinstance(models, list | tuple):
        listed = list(models)
    elif isinstance(models, np.ndarray) or is_torch(models):
        listed = list(np.asarray(models) if isinstance(models, np.ndarray) else models) if models.ndim else []
    elif (
        isinstance(models, str | os.PathLike | Mapping)
        or is_torch(models, "Module")
        or not isinstance(models, Iterable)
    ):
        raise InvalidValueError(f"models must be a list of models, not one {type(models).__name__}.")
    else:  # a generator may reuse its item's memory for the next
        listed = [model if isinstance(model, str | os.PathLike) else detached(model) for model in models]
    if not listed:
        raise InvalidValueError("There are no models to aggregate.")
    return listed


def _labels(models: Sequence[Model], names: Iterable[str] | None) -> Sequence[str]:
    if names is not None:
        labels = [str(name) for name in _one_each(names, len(models), "names")]
    elif isinstance(models[0], str | os.PathLike):
        labels = [str(model if isinstance(model, str | os.PathLike) else k) for k, model in enumerate(models)]
    else:
        return positions(len(models))
    if len(set(labels)) < len(labels):
        raise InvalidValueError(f"The model {Counter(labels).most_common(1)[0][0]!r} is given twice.")
    return labels


def _weights(weights: Iterable[float], labels: Sequence[str]) -> list[float]:
    checked = _each(checked_weight, _one_each(weights, len(labels), "weights"), labels)
    if not any(checked):
        raise InvalidValueError("The weights sum to zero.")
    return checked


def _one_each(values: Any, count: int, what: str) -> list[Any]:
    if isinstance(values, str | Mapping | set) or not isinstance(values, Iterable):
        raise InvalidValueError(f"{what} must be a list in the order of the models, not a {type(values).__name__}.")
    listed: list[Any] = values.tolist() if isinstance(values, np.ndarray) and values.ndim else list(values)
    if len(listed) != count:
        raise InvalidValueError(f"There are {count} models but {len(listed)} {what}.")
    return listed


def _each(function: Callable[[Any], Result], items: Sequence[Any], labels: Sequence[str]) -> list[Result]:
    """Apply the function to each model's item, and name the model in any error."""
    results: list[Result] = []
    try:
        for item in items:
            results.append(function(item))  # noqa: PERF401 (the count names the model)
    except InvalidValueError as error:
        label = labels[len(results)]
        subject = "The base model" if label is _BASE else f"Model {label!r}"
        against = f" (compared with {labels[0]!r})" if isinstance(error, MismatchError) and results else ""
        raise type(error)(f"{subject}: {error}{against}.") from error.__cause__
    return results
