"""A round that takes its updates one at a time, in memory that does not grow with their number."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from fedmeld.cohort.matrix import Point, spans
from fedmeld.cohort.points import Offset, difference
from fedmeld.cohort.stored import Stored
from fedmeld.kernels import threads
from fedmeld.models.disk import Spool
from fedmeld.models.layout import Part
from fedmeld.models.tensors import FLOAT64, Array, Tensor
from fedmeld.rounds.output import lower_median
from fedmeld.rounds.round import Outcome, Round, finite_or_refused
from fedmeld.rounds.screening import Entry, stored
from fedmeld.steps.averages import Additive

_HELD_BYTES = 1 << 20


class _RunningSum:
    """`Σ coefficient · delta` in float64."""

    def __init__(self, part: Part, base: Sequence[Tensor]) -> None:
        self.part, self.base, self.total = part, part.pick(base), np.zeros(part.size)
        self.views = np.split(self.total, part.starts[1:-1]) if part.indices else []

    def add(self, tensors: Sequence[Tensor], coefficient: float) -> None:
        rows = Stored([self.part.pick(tensors), self.base, self.views], self.part.starts, FLOAT64)
        point = rows.sum(np.array([coefficient, -coefficient, 1.0]))
        threads.run(lambda span: point.write(*span, self.total[slice(*span)]), spans(0, rows.size, rows.span))


def merge_stream(round: Round, entries: Iterable[Entry], size: Callable[[], int]) -> Outcome:
    """As `Round.merge`, for a strategy that streams. `size` is asked once the entries run out."""
    with finite_or_refused():
        stream = _Stream(round)
        for entry in entries:
            stream.add(entry)
            del entry  # or it would outlive the making of the next
        with np.errstate(all="ignore"):
            return stream.finish(size())


class _Stream:
    def __init__(self, round: Round) -> None:
        assert isinstance(round.strategy.rule, Additive)
        assert round.base is not None
        self.round, self.rule, self.layout = round, round.strategy.rule, round.layout
        self.contexts = round.contexts()
        *self.filter_contexts, self.rule_context = round.merging_contexts(self.contexts)
        self.sum = _RunningSum(self.layout.trained, round.base)
        # Medians need every client's buffers and counters, so those wait in a temporary file.
        self.spool = Spool(_HELD_BYTES)
        self.buffers: list[list[Tensor]] = []
        self.counters: list[list[Tensor]] = []
        self.accepted: dict[str, float] = {}
        self.norms: dict[str, float] = {}
        self.coefficients: dict[str, float] = {}
        self.terms: list[float] = []

    def add(self, entry: Entry) -> None:
        round = self.round
        kept, rows, norms = round.admit([entry], stored(self.layout.trained, [entry.tensors]), measure=True)
        cohort = round.cohort(kept, rows, norms)
        with np.errstate(all="ignore"):
            for step, context in zip(round.strategy.filters, self.filter_contexts, strict=True):
                cohort = round.filtered(step, cohort, context)
                round.rejected.update(context.rejected)
                context.rejected.clear()
            if entry.name in round.rejected or norms is None or not len(norms):
                return
            terms = self.rule.terms(cohort, self.rule_context)
            coefficient = float(cohort.shares(terms).sum())
            self.sum.add(entry.tensors, coefficient)
        self.terms += terms.tolist()
        self.accepted[entry.name], self.norms[entry.name] = entry.weight, float(norms[0])
        self.coefficients[entry.name] = coefficient
        if not round.strategy.privacy:
            self.buffers.append([self.spool.copy(run) for run in self.layout.buffers.pack(entry.tensors)])
            self.counters.append([self.spool.copy(tensor) for tensor in self.layout.counters.pick(entry.tensors)])

    def finish(self, size: int) -> Outcome:
        round, coefficients = self.round, self.coefficients
        round.require_updates(len(self.terms), self.contexts)
        round.prepare(self.contexts, size)
        for context, noted in zip(self.contexts, round.states, strict=True):  # what checking the names found
            context.state = noted | context.state
        trained, master = round.move(self._result(), self.contexts)
        tensors = round.assemble(trained, *self._others())
        return Outcome(tensors, master, self.contexts, self.accepted, 0, lambda: coefficients, self.norms)

    def _result(self) -> Point | Array:
        origin, terms, total = self.round.origin, np.array(self.terms), self.sum.total
        assert origin is not None
        del self.sum
        total /= self.rule.denominator(terms, self.rule_context)
        mean = Offset(origin, lambda start, stop: total[start:stop], origin, lambda: terms)
        point = self.rule.finish(mean, terms, self.rule_context)
        optimizer = self.round.strategy.optimizer
        # The float64 sum goes before the optimiser's new state comes, or they would take five models.
        return difference(point, origin, self.layout.trained.precision) if optimizer and optimizer.slots else point

    def _others(self) -> tuple[list[Array], list[Array]]:
        if self.round.strategy.privacy:
            return self.round.frozen_others()
        part, counters = self.layout.buffers, lower_median(self.layout.counters, self.counters)
        rows = Stored(self.buffers, np.array(part.run_starts), part.precision)
        return self.round.merge_buffers(rows, lambda: np.array(list(self.coefficients.values()))), counters
