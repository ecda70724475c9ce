"""A round that takes its updates one at a time, in memory that does not grow with their number."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fedmeld.cohort.passes import Point, spans
from fedmeld.cohort.points import Offset, difference
from fedmeld.files.disk import Spool
from fedmeld.kernels import threads
from fedmeld.models.tensors import FLOAT64, Array, Tensor
from fedmeld.round.checks import Entry
from fedmeld.round.intake import Admitted, Intake
from fedmeld.round.outcome import Outcome, computing, filtered, require_updates
from fedmeld.round.output import new_model, untrained_only
from fedmeld.round.setting import Setting
from fedmeld.steps.averages import Additive
from fedmeld.steps.base import Filter

_HELD_BYTES = 1 << 20


def run_stream(setting: Setting, intake: Intake, updates: Iterable[Any]) -> Outcome:
    """As `run`, for a strategy that streams."""
    stream = _Stream(setting)
    for one in intake.one_by_one(updates):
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

    def add(self, one: Admitted) -> None:
        cohort = one.cohort(self.setting)
        with computing(one.rows):
            for step, context in zip(self.setting.strategy.steps, self.contexts, strict=True):
                context.scores = one.scores
                cohort = filtered(step, cohort, context) if isinstance(step, Filter) else cohort
            if one.norms is None or not one.entries or any(one.entries[0].name in c.rejected for c in self.contexts):
                return
            [entry], terms = one.entries, self.rule.terms(cohort, self.rule_context)
            self.coefficients[entry.name], self.norms[entry.name] = (
                float(cohort.shares(terms).sum()),
                float(one.norms[0]),
            )
            self._accumulate(entry, self.coefficients[entry.name])
        self.terms += terms.tolist()
        self.accepted.append(
            replace(entry, tensors=untrained_only(self.setting, entry.tensors, self.spool), deltas=None)
        )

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
