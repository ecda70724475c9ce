"""A checked call of `aggregate`, and the round that answers it."""

from collections.abc import Sequence
from typing import NamedTuple

from fedmeld.aggregation.arguments import BASE, each
from fedmeld.models.containers import Flat, Form, Model, flatten, form_of
from fedmeld.models.layout import Layout, OutOfRangeError, majority_dtypes
from fedmeld.models.tensors import Tensor
from fedmeld.rounds.output import Sink
from fedmeld.rounds.round import Outcome, Round
from fedmeld.rounds.screening import Entry, check_distinct_memory, check_private_layout
from fedmeld.strategy import Strategy


class Merged(NamedTuple):
    model: Model
    """Or the path that it was written to."""
    outcome: Outcome
    left_out: dict[str, str]
    error: float | None = None
    """For adapters, the relative error of cutting them to a rank."""


class Request(NamedTuple):
    strategy: Strategy
    labels: Sequence[str]
    weights: Sequence[float]
    buffers: Sequence[str | int]
    seed: int


class Plan:
    """Models that have been found to match, ready to merge."""

    __slots__ = "entries", "first", "round", "size"

    def __init__(self, request: Request, models: Sequence[Model], base: Model) -> None:
        strategy, labels, weights, buffers, seed = request
        flats = each(flatten, models, labels)
        origin = None if base is None else each(flatten, [base], [BASE])[0]

        self.first: Flat = flats[0]._replace(buffers=flats[0].buffers | origin.buffers) if origin else flats[0]
        layout = each(lambda model: Layout.of(model, buffers), [self.first], labels)[0]
        tensors = [flat.tensors for flat in flats]
        flaws: dict[str, str] = {}
        if not layout.is_exactly(flats):
            tensors = each(layout.arrange, flats, labels)
            layout = Layout.of(self.first, buffers, majority_dtypes(tensors))
            found = each(lambda model: _out_of_range(layout, model), tensors, labels)
            flaws = {label: flaw for label, flaw in zip(labels, found, strict=True) if flaw}
        check_distinct_memory(labels, flats)
        check_private_layout(strategy, layout)

        start = each(layout.conform, [origin], [BASE])[0] if origin else None
        self.round = Round(strategy, layout, start, seed=seed, remembers=False, rejected=flaws)
        self.round.check_names(labels)
        self.entries = [entry for entry in map(Entry, labels, tensors, weights) if entry.name not in flaws]
        self.size = len(labels)

    def form(self) -> Form:
        return form_of(self.first.container)

    def run(self, sink: Sink | None = None) -> Outcome:
        self.round.sink = sink
        return self.round.merge(self.entries, self.size, measure=False)


def _out_of_range(layout: Layout, tensors: Sequence[Tensor]) -> str | None:
    """Values beyond the result's dtype are as infinities: they cost their model its place, and stop no merge."""
    try:
        layout.check_dtypes(tensors)
    except OutOfRangeError as error:
        return str(error)
    return None
