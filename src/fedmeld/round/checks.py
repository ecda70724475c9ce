"""Every check on updates, for every interface. The intake runs them.

To check one update, add a function to `CHECKS`. To compare updates by their norms, add one to `COMPARISONS`.
"""

import math
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from fedmeld import kernels
from fedmeld.cohort.geometry import LARGEST_SQUARED_NORM
from fedmeld.cohort.passes import Point, Rows
from fedmeld.errors import InvalidValueError, MismatchError, ModelError
from fedmeld.models.adapters import about
from fedmeld.models.containers import Flat
from fedmeld.models.tensors import Array, Tensor, chunks, memory_of, same_values
from fedmeld.round import facts
from fedmeld.round.metrics import numeric
from fedmeld.round.setting import Setting
from fedmeld.round.update import Update

HEAVIEST = 1e100
"""A weight above this could overflow a running sum."""
MOST_METRICS = 1000
NOTHING: Mapping[str, float] = MappingProxyType({})

_MOST_FACTS = 32
_FEWEST_TO_TELL_A_DELTA = 100
_FAR_MORE_STEPS, _FAR_OFF_PACE = 100, 10


@dataclass(slots=True)
class Entry:
    """An update that has been read, in the layout's order."""

    name: str
    tensors: list[Tensor]
    """The client's model. Read one with `read_whole`, or in pieces with `chunks`: it may lie in a file."""
    deltas: list[Tensor] | None
    """What it sent, if that was a delta."""
    weight: float
    metrics: Mapping[str, float] = NOTHING
    extras: Mapping[str, float] = NOTHING
    round: object = None
    about: Mapping[str, str] = MappingProxyType({})


# What a client claims


def checked_weight(weight: Any, heaviest: float = HEAVIEST) -> float:
    if type(weight) is float and 0 <= weight <= HEAVIEST:
        return weight
    try:
        value = math.nan if isinstance(weight, (str, bytes)) else float(weight)
    except (TypeError, ValueError, OverflowError):
        value = math.nan
    if not 0 <= value < math.inf:
        raise InvalidValueError(f"its weight must be a finite number, zero or more, not {weight!r:.40}")
    if value > heaviest:
        raise InvalidValueError(f"its weight is above the limit of {heaviest:g}")
    return value


def checked_metrics(metrics: Any) -> dict[str, float]:
    if isinstance(metrics, Mapping) and len(metrics) > MOST_METRICS:
        raise InvalidValueError(f"it reports more than the limit of {MOST_METRICS} metrics")
    return numeric(metrics)


def checked_facts(update: Update, model: Flat) -> dict[str, str]:
    stated = update.about or {}
    if not isinstance(stated, Mapping) or len(stated) > _MOST_FACTS:
        raise InvalidValueError(f"its about must be a mapping of at most {_MOST_FACTS} texts")
    return dict(about(model)) | {str(topic): str(text) for topic, text in stated.items()}


def checked_unchanged(names: Any) -> Collection[str]:
    if names and not (isinstance(names, tuple | list | set | frozenset) and all(isinstance(n, str) for n in names)):
        raise InvalidValueError(f"its unchanged must be a list of tensors' names, not {names!r:.40}")
    return names or ()


def checked_extras(update: Update, setting: Setting) -> dict[str, float]:
    if not isinstance(update.extras, Mapping | None):
        raise InvalidValueError("its extras must be a mapping of names to numbers")
    given, extras = update.all_extras(), {}
    for step in setting.strategy.steps:
        for name, (least, most, default) in step.extras.items():
            value = given.get(name, default)
            extras[name] = numeric({name: value}).get(name, math.nan)
            if not least <= extras[name] <= most:
                raise InvalidValueError(
                    f"{step.name} needs its local {name}, from {least:g} to {most:g}, not {value!r:.40}; "
                    "train with fedmeld.Client, or in Flower with fedmeld.flower.client.Site"
                )
    return extras


# One update. Each raises an `InvalidValueError` whose text is the reason, such as "its weight is negative".


def _began_from_this_round(entry: Entry, setting: Setting) -> None:
    if entry.round is not None and setting.remembers and entry.round != setting.number:
        raise InvalidValueError(f"it began from round {entry.round!r:.20}, and the server is at round {setting.number}")


def _keeps_ties(entry: Entry, setting: Setting) -> None:
    layout = setting.layout
    for index, first in layout.ties.items() if layout.ties else ():
        if not same_values(entry.tensors[index], entry.tensors[first]):
            raise MismatchError(
                f"its tensors {layout.names[first]!r} and {layout.names[index]!r} differ, and the global model has one "
                "tensor under both names; tie them on the client too, or give the server separate copies"
            )


def _means_the_same(entry: Entry, setting: Setting) -> None:
    if entry.about and (difference := facts.mismatch(entry.about, setting.layout)):
        raise ModelError(difference)


CHECKS: tuple[Callable[[Entry, Setting], None], ...] = (_began_from_this_round, _keeps_ties, _means_the_same)


# Their values


def bad_values(setting: Setting, models: Sequence[Sequence[Tensor]], squares: Array | None) -> dict[int, str]:
    """Why each model that cannot be merged cannot. Without the squared norms of the deltas, only statistics count."""
    layout = setting.layout
    usable = np.ones(len(models), bool) if squares is None else squares <= LARGEST_SQUARED_NORM
    if layout.buffers.size:
        usable &= setting.passes.squared_norms(setting.rows(layout.buffers, models), None) <= LARGEST_SQUARED_NORM
    return {row: _bad_value(setting, models[row]) for row in (~usable).nonzero()[0].tolist()}


def _bad_value(setting: Setting, tensors: Sequence[Tensor]) -> str:
    layout = setting.layout
    for index in sorted(layout.trained.indices + layout.buffers.indices):
        if not all(np.isfinite(values).all() for values in chunks(tensors[index])):
            return f"tensor {layout.names[index]!r} holds NaN or infinity"
    return "its values are so large that its squared norm overflows"


def check_finite(setting: Setting, tensors: Sequence[Tensor], subject: str) -> None:
    """Of one of the server's own models."""
    squares = setting.passes.squared_norms(setting.rows(setting.layout.trained, [tensors]), None)
    if flaws := bad_values(setting, [tensors], squares):
        raise ModelError(f"{subject}: {flaws[0]}.")


class Measured(NamedTuple):
    """Updates whose values are finite."""

    entries: Sequence[Entry]
    rows: Rows
    centre: Point | None
    """What is subtracted from a row to give its delta."""
    norms: Array
    """The length of each delta."""


# Comparisons. Each yields the row and the reason of any update that must be left out.


def _deltas_sent_as_models(updates: Measured, setting: Setting) -> Iterator[tuple[int, str]]:
    """A trained model keeps most of the one that it began from. A delta is short, and points elsewhere."""
    part, passes = setting.layout.trained, setting.passes
    # Adapters of other ranks, which PEFT folders may have, need not have begun from the base's factors.
    if updates.centre is None or part.size < _FEWEST_TO_TELL_A_DELTA or setting.rank:
        return
    # A few values of the largest tensor clear nearly every update, with no further pass.
    start, own, least_norm = setting.glimpse
    far = updates.norms > least_norm / 4
    if not least_norm or not far.any():
        return
    sample = np.hstack([tile.copy() for _, tile in passes.tiles(updates.rows, None, start, start + len(own))])
    suspects = (far & (sample @ own < own @ own / 2) & (np.square(sample).sum(axis=1) < own @ own)).nonzero()[0]
    if len(suspects) and setting.base:
        base = passes.squared_norms(setting.rows(part, [setting.base]), None)[0]
        for row, sent in zip(suspects.tolist(), passes.squared_norms(updates.rows.take(suspects), None), strict=True):
            product = (base + sent - updates.norms[row] ** 2) / 2
            if 0 < sent < base / 4 and product**2 < base * sent / 4 and updates.entries[row].deltas is None:
                yield row, "it looks like a delta, not a trained model; send it as Update(delta=…)"


def _models_sent_as_deltas(updates: Measured, setting: Setting) -> Iterator[tuple[int, str]]:
    """No training gives a delta that is nearly the global model itself."""
    part = setting.layout.trained
    if part.size < _FEWEST_TO_TELL_A_DELTA or not any(entry.deltas for entry in updates.entries) or not setting.base:
        return
    _, own, least_norm = setting.glimpse
    for row in np.flatnonzero(updates.norms > least_norm / 4).tolist() if own.std() else ():
        if deltas := updates.entries[row].deltas:
            base, sent = (setting.rows(part, [model]) for model in (setting.base, deltas))
            if setting.passes.squared_norms(sent, base.row(0))[0] < updates.norms[row] ** 2 / 4:
                yield row, "its delta looks like a whole model; send it as Update(model)"


def _implausible_steps(updates: Measured, setting: Setting) -> Iterator[tuple[int, str]]:
    """Deltas are divided by the steps claimed, so a false count would scale one, or all, without bound."""
    if "steps" not in setting.strategy.extras:
        return
    reach = np.array([entry.extras["steps"] * entry.extras.get("lr", 1) for entry in updates.entries])
    weights = np.array([entry.weight for entry in updates.entries])

    def times_usual(values: Array) -> Array:
        ratios: Array = values / np.quantile(values, 0.5, method="lower")
        return np.nan_to_num(ratios, nan=1)

    steps, per_weight, pace = times_usual(reach), times_usual(reach / weights), times_usual(updates.norms / reach)
    # A large site takes many steps too, but it also weighs more, or moves further.
    many = (np.minimum(steps, per_weight) >= _FAR_MORE_STEPS) & (pace <= 1 / _FAR_OFF_PACE)
    few = (np.maximum(steps, per_weight) <= 1 / _FAR_MORE_STEPS) & (pace >= _FAR_OFF_PACE)
    overflows = ~((updates.norms * reach.max() / reach) ** 2 <= LARGEST_SQUARED_NORM)
    for row in np.flatnonzero(many | few | overflows).tolist():
        yield row, f"its local steps come to {steps[row]:.3g} times the usual, which its delta does not bear out"


COMPARISONS: tuple[Callable[[Measured, Setting], Iterator[tuple[int, str]]], ...] = (
    _deltas_sent_as_models,
    _models_sent_as_deltas,
    _implausible_steps,
)


# The caller's own mistakes, which always raise


def check_separate(names: Sequence[str], models: Sequence[Flat]) -> None:
    """One object that held each client's model in turn now holds only the last."""
    held = [k for k, model in enumerate(models) if model.source is not None]
    if len(held) < 2 or _begin_apart([models[k].tensors[0] for k in held]):
        return
    groups: dict[object, list[int]] = {}
    for k in held:
        source, filled = models[k].source, (tensor for tensor in models[k].tensors if 0 not in tensor.shape)
        first = os.path.realpath(source) if isinstance(source, str | os.PathLike) else next(map(memory_of, filled), k)
        groups.setdefault(first, []).append(k)
    for key, group in groups.items():
        owners: dict[object, int] = {}
        for k in group if len(group) > 1 else ():
            model = models[k]
            owner = owners.setdefault(
                isinstance(key, str) or tuple(memory_of(t) for t in model.tensors if 0 not in t.shape), k
            )
            # The same dict or list may stand for several clients, such as attackers, but not for all.
            alike = models[owner].source is model.source and model.module is None and not isinstance(key, str)
            if owner != k and not (alike and any(other.source is not model.source for other in models)):
                raise ModelError(_shared(names[owner], names[k], isinstance(key, str)))


def _shared(first: str, second: str, is_file: bool) -> str:
    if is_file:
        return f"Models {first!r} and {second!r} are the same file, given twice."
    return (
        f"Models {first!r} and {second!r} share all their memory, as one network and its state_dict() do, so only its "
        "last values remain. Copy each when you take it: copy.deepcopy(net.state_dict())."
    )


def _begin_apart(tensors: Sequence[Any]) -> bool:
    """Whether these are arrays that hold values at different addresses. A quick test for many."""
    if set(map(type, tensors)) != {np.ndarray} or not all(tensor.size for tensor in tensors):
        return False
    addresses = np.fromiter(map(id, tensors), np.int64, len(tensors))
    kernels.replace_ids_by_addresses(addresses)
    return len(set(addresses.tolist())) == len(tensors)
