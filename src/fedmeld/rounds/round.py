"""A round over a cohort that is all at hand."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from fedmeld.cohort.cohort import Cohort
from fedmeld.cohort.matrix import NonFiniteError, Point
from fedmeld.cohort.stored import Stored
from fedmeld.errors import DivergedError, RoundError, StrategyError
from fedmeld.kernels.threads import single_blas_thread
from fedmeld.models.layout import Layout
from fedmeld.models.tensors import Array, Tensor
from fedmeld.rounds import tolerance
from fedmeld.rounds.output import Sink, advance, evaluate, lower_median
from fedmeld.rounds.screening import Entry, check_finite, screen, stored
from fedmeld.steps.base import Context, Filter, State
from fedmeld.steps.optimizers import SGD
from fedmeld.strategy import Strategy


@dataclass
class Outcome:
    """What a round came to. Nothing has been committed."""

    tensors: list[Array]
    master: Array | None
    contexts: list[Context]
    """One for each step, with its new state."""
    accepted: dict[str, float]
    """Each client's weight as reported."""
    f: int
    shares: Callable[[], dict[str, float]]
    norms: dict[str, float]

    def influence(self) -> dict[str, float]:
        """Each accepted client's coefficient in the result, scaled so that they sum to one."""
        with np.errstate(all="ignore"), single_blas_thread():
            shares = self.shares()
        total = sum(map(abs, shares.values())) or 1.0
        return {name: abs(shares.get(name, 0.0)) / total for name in self.accepted}


@dataclass
class Round:
    """Everything that is fixed before a round's updates are read. It changes none of it."""

    strategy: Strategy
    layout: Layout
    base: Sequence[Tensor] | None = None
    master: Array | None = None
    """The trained tensors in more precision than they were sent in."""
    number: int = 0
    states: Sequence[State] = ()
    seed: int = 0
    expected: float | None = None
    """The denominator under privacy, if not the round's size."""
    population: int | None = None
    available: int = 0
    validate: Callable[[Sequence[Tensor]], float] | None = None
    own_score: float = 0.0
    trusted: Sequence[Tensor] | None = None
    remembers: bool = True
    sink: Sink | None = None
    """Where the new model goes as it is made. The outcome then holds no tensors."""
    rejected: dict[str, str] = field(default_factory=dict)
    scores: dict[str, float] = field(default_factory=dict)

    @cached_property
    def origin(self) -> Point | None:
        return self._point(self.base)

    def _point(self, tensors: Sequence[Tensor] | None) -> Point | None:
        return None if tensors is None else stored(self.layout.trained, [tensors]).row(0)

    def contexts(self) -> list[Context]:
        """A fresh one for each step."""
        trusted, rate = self._point(self.trusted), self.strategy.sampling_rate
        return [
            Context(
                round=self.number,
                state=dict(self.states[place]) if self.states else {},
                sampling_rate=rate,
                scores=self.scores,
                own_score=self.own_score,
                trusted=trusted,
                population=self.population,
                available=self.available,
                defended=self.strategy.defends,
                remembers=self.remembers,
                seed=(self.seed, self.number, place),
            )
            for place in range(len(self.strategy.steps))
        ]

    def merging_contexts(self, contexts: Sequence[Context]) -> Sequence[Context]:
        """Those of the filters and the rule."""
        stop = len(contexts) - (self.strategy.optimizer is not None)
        return contexts[stop - len(self.strategy.filters) - 1 : stop]

    def check_names(self, names: Sequence[str]) -> None:
        """Let each step check its settings against the clients. What it notes joins the round's state."""
        states = [dict(state) for state in self.states] or [{} for _ in self.strategy.steps]
        for step, state in zip(self.strategy.steps, states, strict=True):
            step.check_names(names, state)
        self.states = states

    def merge(self, entries: Sequence[Entry], size: int, measure: bool) -> Outcome:
        """Merge these updates out of `size` invited.

        With `measure`, a first pass takes the norms and so finds bad values. Without, the rule's own
        passes notice them, and the round starts again if they do.
        """
        rows = stored(self.layout.trained, [entry.tensors for entry in entries])
        if not measure:
            try:
                return self._attempt(*self.admit(entries, rows, False), size)
            except NonFiniteError:
                if self.base is not None:
                    check_finite(self.layout, self.base, "The base model")
        with finite_or_refused():
            return self._attempt(*self.admit(entries, rows, True), size)

    def admit(
        self, entries: Sequence[Entry], rows: Stored, measure: bool
    ) -> tuple[Sequence[Entry], Stored, Array | None]:
        """The entries, rows and norms that remain once bad values and scores are rejected."""
        if not measure and not self.layout.buffers.size:
            return entries, rows, None
        with np.errstate(all="ignore"):
            squares, flaws = screen(
                self.layout, [entry.tensors for entry in entries], rows if measure else None, self.origin
            )
        for row, entry in enumerate(entries if self.validate else ()):
            if self.validate and row not in flaws:
                self.scores[entry.name] = self.validate(entry.tensors)
                if not math.isfinite(self.scores[entry.name]):
                    flaws[row] = "its validation score is not finite"
        if flaws:
            self.rejected.update((entries[row].name, flaw) for row, flaw in flaws.items())
            kept = np.array([row for row in range(len(entries)) if row not in flaws], np.int64)
            entries, squares = [entries[row] for row in kept], squares[kept]
            rows = stored(self.layout.trained, [entry.tensors for entry in entries])
        return entries, rows, np.sqrt(squares) if measure else None

    def cohort(self, entries: Sequence[Entry], rows: Stored, norms: Array | None) -> Cohort:
        weighs = self.strategy.rule.uses_weights()
        weights = np.array([entry.weight for entry in entries]) if weighs else np.ones(len(entries))
        return Cohort(rows, self.origin, weights, [entry.name for entry in entries], norms=norms)

    def _attempt(self, entries: Sequence[Entry], rows: Stored, norms: Array | None, size: int) -> Outcome:
        contexts, names = self.contexts(), [entry.name for entry in entries]
        self.prepare(contexts, size)
        tiny = rows.rows**2 * max(rows.size, rows.rows) < 2**17  # BLAS would use one thread anyway
        with np.errstate(all="ignore"), nullcontext() if tiny else single_blas_thread():
            received = self._received(self.cohort(entries, rows, norms), entries, contexts)
            point, cohort, f = self._run_steps(received, contexts, size)
            trained, master = self.move(point, contexts)
            if norms is None and rows.size and np.count_nonzero(rows.seen) < rows.rows:
                Cohort(rows.take(np.flatnonzero(~rows.seen)), None, np.empty(0), ()).norms()  # raises on a bad value
            for context in contexts:
                self.rejected.update(context.rejected)
            kept = [row for row, name in enumerate(names) if name not in self.rejected]
            others = self._merge_others(
                [entries[row].tensors for row in kept], lambda: _weights_of(cohort, names)[kept]
            )
        return Outcome(
            self.assemble(trained, *others),
            master,
            contexts,
            {names[row]: entries[row].weight for row in kept},
            f,
            lambda: dict(zip(names, point.shares().tolist(), strict=True)),
            {} if norms is None else {names[row]: float(norms[row]) for row in kept},
        )

    def _received(self, cohort: Cohort, entries: Sequence[Entry], contexts: Sequence[Context]) -> Cohort:
        """The cohort after the server's half of each client algorithm."""
        for step, context in zip(self.strategy.algorithms, contexts[bool(self.strategy.sampler) :], strict=False):
            context.work = {entry.name: entry.work for entry in entries if entry.work}
            cohort = step.receive(cohort, context) if len(cohort) else cohort
        return cohort

    def assemble(self, trained: list[Array], buffers: list[Array], counters: list[Array]) -> list[Array]:
        if self.sink:
            return []
        return self.layout.assemble(trained, buffers, counters, self.layout.local.pack(self.base or ()))

    def prepare(self, contexts: Sequence[Context], size: int) -> None:
        for context in contexts:
            context.expected = size if self.expected is None else self.expected

    def _run_steps(self, cohort: Cohort, contexts: Sequence[Context], size: int) -> tuple[Point, Cohort, int]:
        """The rule's point, the cohort that it was given, and the f that the whole chain withstands."""
        strategy, missing, bounds = self.strategy, size, []
        self.require_updates(len(cohort), contexts)
        counts = tolerance.plan(strategy, max(size, 1))
        steps = (*strategy.filters, strategy.rule)
        for step, count, context in zip(steps, counts, self.merging_contexts(contexts), strict=True):
            self.require_updates(len(cohort), contexts)
            context.missing = missing = size - len(cohort) if cohort.names else missing
            if count is not None:
                context.f = tolerance.settle(step, count, len(cohort), missing)
            if isinstance(step, Filter):
                bounds += [] if count is None else [context.f]
                cohort = self.filtered(step, cohort, context)
        result = strategy.rule.combine(cohort, context)
        point = result if isinstance(result, Point) else cohort.point(result)
        return point, cohort, min([*bounds, strategy.rule.withstands(len(cohort), context.f)])

    @staticmethod
    def filtered(step: Filter, cohort: Cohort, context: Context) -> Cohort:
        result = step.apply(cohort, context) if len(cohort) else cohort
        if not isinstance(result, Cohort):
            raise StrategyError(f"The filter {step.name} must return a cohort, not {type(result).__name__}.")
        return result

    def require_updates(self, count: int, contexts: Sequence[Context]) -> None:
        """Under privacy an empty round goes on: stopping would itself tell something."""
        if not count and not self.strategy.privacy:
            reasons = self.rejected | {name: why for context in contexts for name, why in context.rejected.items()}
            raise RoundError(f"No update is left to aggregate.{describe(reasons)}")

    def move(self, point: Point | Array, contexts: Sequence[Context]) -> tuple[list[Array], Array | None]:
        """The new trained tensors and master copy."""
        optimizer = self.strategy.optimizer
        if isinstance(point, Point) and optimizer is None and self.master is None:
            return evaluate(point, self.layout.trained, self.sink), None
        assert self.origin is not None
        context = contexts[-1] if optimizer else Context()
        return advance(point, self.origin, self.master, optimizer or SGD(), context, self.layout.trained, self.sink)

    def _merge_others(
        self, models: Sequence[Sequence[Tensor]], weights: Callable[[], Array]
    ) -> tuple[list[Array], list[Array]]:
        layout = self.layout
        if self.strategy.privacy:
            return self.frozen_others()
        buffers = self.merge_buffers(stored(layout.buffers, models), weights) if layout.buffers.indices else []
        counters = [layout.counters.pick(model) for model in models] if layout.counters.indices else []
        return buffers, lower_median(layout.counters, counters, self.sink)

    def frozen_others(self) -> tuple[list[Array], list[Array]]:
        assert self.base is not None
        buffers, counters = self.layout.buffers, self.layout.counters
        return (
            evaluate(stored(buffers, [self.base]).row(0), buffers, self.sink) if buffers.indices else [],
            lower_median(counters, [counters.pick(self.base)], self.sink),
        )

    def merge_buffers(self, rows: Stored, weights: Callable[[], Array]) -> list[Array]:
        cohort = Cohort(rows, None, np.ones(rows.rows), ())
        point = cohort.trimmed_mean((rows.rows - 1) // 2) if self.strategy.defends else cohort.mean(weights())
        return evaluate(point, self.layout.buffers, self.sink)


def _weights_of(cohort: Cohort, names: Sequence[str]) -> Array:
    """Each client's weight after the filters, whatever they did to its delta."""
    if not cohort.names:
        return cohort.shares(cohort.weights)
    weights = dict(zip(cohort.names, cohort.weights.tolist(), strict=True))
    return np.array([weights.get(name, 0.0) for name in names])


def describe(reasons: dict[str, str]) -> str:
    """A few rejections, to end a message with."""
    shown = [f" {name!r}: {reason}." for name, reason in list(reasons.items())[:3]]
    return "".join(shown) + (f" And {len(reasons) - 3} more." if len(reasons) > 3 else "")


@contextmanager
def finite_or_refused() -> Iterator[None]:
    try:
        yield
    except NonFiniteError:
        raise DivergedError("The new model or a step's state would not be finite in the model's dtype.") from None
