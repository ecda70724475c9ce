"""A round that takes its updates one at a time, in memory that does not grow with their number."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fedmeld.cohort.cohort import Cohort
from fedmeld.cohort.passes import Point, spans
from fedmeld.cohort.points import Offset, difference
from fedmeld.errors import DivergedError, StrategyError
from fedmeld.files.disk import Spool
from fedmeld.kernels import threads
from fedmeld.models.tensors import FLOAT64, Array, Tensor
from fedmeld.round.checks import Entry
from fedmeld.round.intake import AT_HAND, Admitted, Intake
from fedmeld.round.outcome import Outcome, computing, filtered, require_updates
from fedmeld.round.output import new_model, untrained_only
from fedmeld.round.setting import Setting
from fedmeld.steps.averages import Additive
from fedmeld.steps.base import Context, Filter

_HELD_BYTES = 1 << 20


def _alone(step: Filter, cohort: Cohort, context: Context) -> Cohort:
    """The filter's work on one update, with no way to carry anything to another client's, or into a checkpoint."""
    own = replace(context, state=dict(context.state), rejected={})
    result = filtered(step, cohort, own)
    if own.state.keys() != context.state.keys() or any(own.state[k] is not v for k, v in context.state.items()):
        raise StrategyError(f"{step.name} keeps state, which privacy would save and use without noise.")
    if len(result) and list(result.names) != list(cohort.names):
        raise StrategyError(f"{step.name} must pass on each client's update once, under its name, or not at all.")
    context.rejected.update((name, own.rejected[name]) for name in cohort.names if name in own.rejected)
    return result


def _has_users_filter(setting: Setting) -> bool:
    return any(not type(step).__module__.startswith("fedmeld.") for step in setting.strategy.filters)


def is_checked_alone(setting: Setting) -> bool:
    """Whether the round must stream even a list: privacy does not rest on a user's word that a filter is per client."""
    return setting.strategy.privacy.withhold(False, True) and _has_users_filter(setting)


def run_stream(setting: Setting, intake: Intake, updates: Iterable[Any]) -> Outcome:
    """As `run`, for a strategy that streams."""
    if not setting.streams:
        raise StrategyError("Under privacy a filter of your own sees one update at a time, which this round cannot do.")
    stream, listed = _Stream(setting), intake.admit(updates).entries if isinstance(updates, AT_HAND) else None
    for one in intake.one_by_one(updates) if listed is None else (intake.screened([entry]) for entry in listed):
        stream.add(one)
        del one  # or it would outlive the making of the next
    return stream.finish(intake.screened([]))


class _Stream:
    def __init__(self, setting: Setting) -> None:
        strategy = setting.strategy
        assert isinstance(strategy.rule, Additive)
        self.setting, self.rule, self.contexts = setting, strategy.rule, setting.contexts()
        self.rule_context = self.contexts[-2 if strategy.optimizer else -1]
        self.total = np.zeros(setting.layout.trained.size)
        """`Σ coefficient · delta`."""
        self.views = np.split(self.total, setting.layout.trained.starts[1:-1]) if setting.layout.trained.indices else []
        # Medians need every client's statistics and counters, so those wait in a temporary file.
        self.spool = Spool(_HELD_BYTES)
        self.accepted: list[Entry] = []
        self.norms: dict[str, float] = {}
        self.coefficients: dict[str, float] = {}
        self.terms: list[float] = []
        self.only_scales, self.isolates = not _has_users_filter(setting), is_checked_alone(setting)

    def add(self, one: Admitted) -> None:
        if one.norms is None or not one.entries:
            return
        [entry] = one.entries
        try:
            with computing(one.rows):
                cohort = self._filtered(one)
                terms = self.rule.terms(cohort, self.rule_context) if len(cohort) else np.zeros(0)
                if any(entry.name in context.rejected for context in self.contexts):
                    return
                coefficient = float(cohort.shares(terms).sum())
                if self.only_scales:
                    self._accumulate(entry, coefficient)
                else:
                    self.total += cohort.delta(cohort.sum(terms))
        except DivergedError:
            if not self.isolates:
                raise
            self.rule_context.rejected[entry.name] = "a filter made it infinite"  # stopping would tell of this client
            return
        self.coefficients[entry.name], self.norms[entry.name] = coefficient, float(one.norms[0])
        self.terms += terms.tolist()
        self.accepted.append(
            replace(entry, tensors=untrained_only(self.setting, entry.tensors, self.spool), deltas=None)
        )

    def _filtered(self, one: Admitted) -> Cohort:
        cohort, name = one.cohort(self.setting), one.entries[0].name
        scores = {name: one.scores[name]} if name in one.scores else {}
        for step, context in zip(self.setting.strategy.steps, self.contexts, strict=True):
            if isinstance(step, Filter):
                context.scores = scores
                cohort = _alone(step, cohort, context) if self.isolates else filtered(step, cohort, context)
        return cohort

    def _accumulate(self, entry: Entry, coefficient: float) -> None:
        part, total = self.setting.layout.trained, self.total
        models: list[Sequence[Tensor]] = [
            part.pick(entry.deltas or entry.tensors),
            part.pick(self.setting.base or ()),
            self.views,
        ]
        rows = self.setting.passes.rows(models, part.starts, FLOAT64)
        point = rows.sum(np.array([coefficient, 0 if entry.deltas else -coefficient, 1.0]))
        threads.run(lambda span: point.write(*span, total[slice(*span)]), spans(0, rows.size, rows.span))

    def finish(self, rest: Admitted) -> Outcome:
        setting, contexts, coefficients = self.setting, self.contexts, self.coefficients
        setting.close(contexts, rest.replied, rest.size)
        require_updates(setting, len(self.terms), rest, contexts)
        with computing(rest.rows):
            weights = np.array(list(coefficients.values()))
            tensors, master = new_model(setting, self._result(), contexts[-1], self.accepted, lambda: weights)
        return Outcome.of(setting, rest, contexts, tensors, master, self.accepted, 0, self.norms, lambda: coefficients)

    def _result(self) -> Point | Array:
        origin, terms, total = self.setting.origin, np.array(self.terms), self.total
        assert origin is not None
        del self.total, self.views
        total /= self.rule.denominator(terms, self.rule_context)
        mean = Offset(origin, lambda start, stop: total[start:stop], origin, lambda: terms)
        point = self.rule.finish(mean, terms, self.rule_context)
        optimizer = self.setting.strategy.optimizer
        # The float64 sum goes before the optimiser's new state comes, or they would take five models.
        return (
            difference(point, origin, self.setting.layout.trained.precision) if optimizer and optimizer.slots else point
        )
