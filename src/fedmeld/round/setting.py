"""What is fixed before a round's updates are read."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from fedmeld.cohort.compiled.backend import COMPILED
from fedmeld.cohort.passes import Passes, Point, Rows
from fedmeld.models.adapters import Rank
from fedmeld.models.layout import Layout, Part
from fedmeld.models.tensors import FLOAT64, Array, Tensor, read_range
from fedmeld.steps.base import Context, State
from fedmeld.strategy import Strategy


@dataclass(frozen=True)
class Setting:
    strategy: Strategy
    layout: Layout
    base: Sequence[Tensor] | None = None
    """The global model."""
    kept: Sequence[Tensor] = ()
    """A model that holds the values of the frozen and local tensors. It is the global one, if there is one."""
    seed: int = 0
    remembers: bool = True
    """Whether there are later rounds."""
    number: int = 0
    """The rounds finished."""
    master: Array | None = None
    """The trained tensors in more precision than they are sent in."""
    states: Sequence[State] = ()
    population: int | None = None
    min_updates: int = 1
    invited: Collection[str] | None = None
    """Who may reply, if not anyone."""
    expected: float | None = None
    """The round's size as it was known beforehand, if not the number who reply."""
    available: int = 0
    validate: Callable[[Sequence[Tensor]], float] | None = None
    own_score: float = 0.0
    trusted: Sequence[Tensor] | None = None
    convicted: Mapping[str, str] = field(default_factory=dict)
    passes: Passes[Any] = COMPILED
    rank: Rank = None

    @property
    def streams(self) -> bool:
        """Whether the round can take its updates one at a time. LoRA's products are merged all at once."""
        return self.strategy.streams and not self.layout.roles.pairs

    def rows(self, part: Part, models: Sequence[Sequence[Tensor]]) -> Rows:
        """The matrix of one part of these models."""
        whole = part.indices == list(range(len(models[0]))) if models else True
        rows: Rows = self.passes.rows(models if whole else list(map(part.pick, models)), part.starts, part.precision)
        return rows

    def point(self, model: Sequence[Tensor] | None) -> Point | None:
        return None if model is None else self.rows(self.layout.trained, [model]).row(0)

    @cached_property
    def origin(self) -> Point | None:
        """The global model's trained tensors."""
        return self.point(self.base)

    @cached_property
    def glimpse(self) -> tuple[int, Array, float]:
        """The place of a few values in the global model's largest trained tensor, they, and the norm they suggest."""
        assert self.base is not None
        index, start, size = self.layout.trained.largest
        skipped = max(size - 256, 0) // 2  # an embedding's first or last row may be padding, which is zero
        values = read_range(self.base[index], skipped, min(size, skipped + 256)).astype(FLOAT64)
        return start + skipped, values, math.sqrt(values @ values * size / len(values))

    def contexts(self, **known: Any) -> list[Context]:
        """A fresh one for each step, with these further fields."""
        strategy, states = self.strategy, self.states
        return [
            Context(
                self.number, dict(states[place]) if states else {}, sampling_rate=strategy.sampling_rate,
                own_score=self.own_score, population=self.population, available=self.available,
                defended=strategy.defends, remembers=self.remembers, seed=(self.seed, self.number, place),
                convicted=self.convicted, **known,
            )
            for place in range(len(strategy.steps))
        ]  # fmt: skip

    def close(self, contexts: Sequence[Context], names: Collection[str], size: int) -> None:
        """Tell the steps the round's size, and let them check their settings against any new clients."""
        for step, context in zip(self.strategy.steps, contexts, strict=True):
            context.expected = size if self.expected is None else self.expected
            if self.invited is None:
                step.check_names(list(names), context.state)
