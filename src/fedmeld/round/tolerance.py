"""Turning each step's `f` into a count, and keeping the round going when clients drop out."""

import math
from fractions import Fraction
from functools import lru_cache

from fedmeld.cohort.cohort import Cohort
from fedmeld.errors import RoundError
from fedmeld.steps.base import Context, Step
from fedmeld.strategy import Strategy

Counts = tuple[int | None, ...]
"""The f of each filter and of the rule; None for a step that has no f."""


class Tolerance:
    """How many bad clients each filter and the rule must allow for, in their order, in one round."""

    def __init__(self, strategy: Strategy, size: int, min_updates: int) -> None:
        self.rule, self.size, self.missing = strategy.rule, size, size
        self.strategy, self.min_updates = strategy, min_updates
        self.counts = iter(plan(strategy, max(size, 1)))
        self.settled: list[int | None] = []

    def settle(self, step: Step, cohort: Cohort, context: Context) -> None:
        """Tell the next step its f, and how many clients are missing."""
        context.missing = self.missing = self.size - len(cohort) if cohort.names else self.missing
        if (count := next(self.counts)) is not None:
            context.f = count = _settled(step, count, len(cohort), self.missing)
        self.settled.append(count)
        if context.convicted:
            counts = plan(self.strategy, max(self.size, 1))
            allowed = min((f for f in counts if f is not None), default=0) - self.missing
            spare = max(len(cohort) - _clients_needed(self.strategy, counts), allowed)
            context.droppable = max(min(spare, len(cohort) - self.min_updates), 0)

    def withstood(self, count: int) -> int:
        """By the whole chain, whose rule got that many updates."""
        *filters, rule = self.settled
        return min([*(f for f in filters if f is not None), self.rule.withstands(count, rule or 0)])


def _clients_needed(strategy: Strategy, counts: Counts) -> int:
    needed = strategy.rule.clients_needed(counts[-1] or 0)
    for step, f in zip(strategy.filters[::-1], counts[-2::-1], strict=True):
        needed = max(step.clients_before(needed), step.clients_needed(f or 0))
    return needed


@lru_cache(maxsize=256)
def plan(strategy: Strategy, size: int) -> Counts:
    """The counts for a round of `size` clients, before any is found missing or is rejected."""
    steps = (*strategy.filters, strategy.rule)
    rule_f = getattr(strategy.rule, "f", None)

    def counts(unset: int, least_share: int) -> Counts:
        def count(step: Step) -> int | None:
            if not hasattr(step, "f"):
                return None
            f = rule_f if step.f is None else step.f
            if isinstance(f, float):
                return max(math.floor(Fraction(str(f)) * size), least_share) if f else 0
            return unset if f is None else int(f)

        return tuple(map(count, steps))

    def fits(candidate: Counts) -> bool:
        return _clients_needed(strategy, candidate) <= size

    least_share = int(fits(counts(1, 1)))
    low, high = 1, size  # the most that the whole chain tolerates, by bisection
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if fits(counts(middle, least_share)) else (low, middle - 1)
    chosen = counts(low, least_share)
    if not fits(chosen):
        f = max(count or 0 for count in chosen)
        raise RoundError(
            f"{strategy} needs at least {_clients_needed(strategy, chosen)} clients to withstand f={f}, "
            f"and the round has {size}."
        )
    return chosen


def _settled(step: Step, f: int, count: int, missing: int) -> int:
    """The f for a step that gets `count` updates. The missing may be attackers, if f allows so many."""
    for lowered in range(f, f - missing - 1 if missing <= f else f - 1, -1):
        if count >= step.clients_needed(lowered):
            return lowered
    raise RoundError(
        f"{step.name} needs at least {step.clients_needed(f)} updates to withstand f={f}, and has {count}, "
        f"with {missing} missing or rejected."
    )
