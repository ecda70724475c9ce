"""The round itself."""

from collections.abc import Sequence

import numpy as np

from fedmeld.cohort.cohort import Cohort
from fedmeld.cohort.passes import Point
from fedmeld.cohort.points import Offset
from fedmeld.models.tensors import Array
from fedmeld.round.intake import Admitted
from fedmeld.round.outcome import Outcome, computing, filtered, require_updates
from fedmeld.round.output import Sink, new_model
from fedmeld.round.setting import Setting
from fedmeld.round.tolerance import Tolerance
from fedmeld.round.view import on_products
from fedmeld.steps.base import Filter, Rule
from fedmeld.steps.clients import ClientAlgorithm


def run(setting: Setting, admitted: Admitted, sink: Sink | None = None) -> Outcome:
    """Take the updates through the strategy's steps to a new model. Nothing that it is given changes.

    With a sink, the model goes there as it is made, and the outcome holds no tensors.
    """
    if setting.layout.roles.pairs:
        return on_products(run, setting, admitted, sink)
    strategy, entries = setting.strategy, admitted.entries
    extras = {entry.name: entry.extras for entry in entries} if strategy.extras else {}
    contexts = setting.contexts(scores=admitted.scores, extras=extras, trusted=_trusted(setting, admitted))
    setting.close(contexts, admitted.replied, admitted.size)
    require_updates(setting, len(entries), admitted, contexts)
    tolerance, cohort = Tolerance(strategy, admitted.size, setting.min_updates), admitted.cohort(setting)
    names = cohort.names
    with computing(admitted.rows):
        for step, context in zip(strategy.steps, contexts, strict=True):
            if isinstance(step, ClientAlgorithm):
                cohort = step.receive(cohort, context) if len(cohort) else cohort
            elif isinstance(step, Filter):
                tolerance.settle(step, cohort, context)
                cohort = filtered(step, cohort, context)
                require_updates(setting, len(cohort), admitted, contexts)
            elif isinstance(step, Rule):
                tolerance.settle(step, cohort, context)
                point = _in_the_model(step.combine(cohort, context), cohort, setting, admitted)
        rejected = {name: reason for context in contexts for name, reason in context.rejected.items()}
        kept = [row for row, name in enumerate(names) if name not in rejected] if rejected else range(len(names))
        accepted = [entries[row] for row in kept] if rejected else entries
        tensors, master = new_model(setting, point, contexts[-1], accepted, lambda: _weights(cohort, names)[kept], sink)
        _read_the_rest(setting, admitted)
    norms = {} if admitted.norms is None else {names[row]: float(admitted.norms[row]) for row in kept}
    return Outcome.of(
        setting, admitted, contexts, tensors, master, accepted, tolerance.withstood(len(cohort)), norms,
        lambda: dict(zip(names, point.shares().tolist(), strict=True)),
    )  # fmt: skip


def _trusted(setting: Setting, admitted: Admitted) -> Point | None:
    """The server's own update, in the same form as the rows."""
    trusted, origin = setting.point(setting.trusted), setting.origin
    if trusted and origin and not admitted.centre:
        return Offset(trusted, lambda start, stop: -origin.read(start, stop), trusted, trusted.shares)
    return trusted


def _in_the_model(result: Point | Array, cohort: Cohort, setting: Setting, admitted: Admitted) -> Point:
    """A rule's result as a model, also where the rows are deltas."""
    point = result if isinstance(result, Point) else cohort.point(result)
    return point if admitted.centre is setting.origin else Offset(setting.origin, point.read, point, point.shares)


def _weights(cohort: Cohort, names: Sequence[str]) -> Array:
    """Each client's weight after the filters, whatever they did to its delta."""
    if not cohort.names:
        return cohort.shares(cohort.weights)
    weights = dict(zip(cohort.names, cohort.weights.tolist(), strict=True))
    return np.array([weights.get(name, 0.0) for name in names])


def _read_the_rest(setting: Setting, admitted: Admitted) -> None:
    """Where the intake measured nothing, an update that the rule never read may still hold bad values."""
    if admitted.norms is None and admitted.rows.size and len(unread := admitted.rows.unread()):
        admitted.cohort(setting).take(unread).norms()
