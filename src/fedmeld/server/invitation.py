"""Who may reply to the next round, and what that means for privacy."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fedmeld.checkpoints.snapshot import Snapshot
from fedmeld.errors import InvalidValueError
from fedmeld.server.setup import round_after
from fedmeld.steps.base import State
from fedmeld.steps.sampling import Poisson, Uniform


class Invitation(NamedTuple):
    available: list[str]
    invited: list[str]
    states: Sequence[State]
    """The steps' states, once they have seen the names."""
    expected: float
    """The denominator under privacy."""
    drawn: bool
    """Whether it is a fresh draw of the server's own. Only that amplifies privacy."""
    size: int | None = None


def sorted_names(names: Iterable[str], method: str) -> list[str]:
    if isinstance(names, str | bytes) or not isinstance(names, Iterable):
        raise InvalidValueError(f"{method} takes a list of client names, not {names!r:.40}.")
    return sorted(set(map(str, names)))


def draw(now: Snapshot, names: list[str], size: int | None) -> Invitation:
    """All the names, or the sampler's choice of them."""
    strategy, round = now.strategy, round_after(now)
    sampler = strategy.sampler
    if size is not None:
        sampler = type(sampler)(**dict(sampler) | {"size": size}) if sampler else Uniform(size=size)
    round.check_names(names)
    invited = names
    if sampler:
        context = round.contexts()[0]
        context.secret = strategy.privacy.secret("selection", now.round) if strategy.privacy else None
        invited = sorted(set(sampler.draw(names, context)))
        if strategy.sampler:
            round.states = [context.state, *round.states[1:]]
    expected = sampler.rate * (now.settings.population or len(names)) if isinstance(sampler, Poisson) else len(invited)
    return Invitation(names, invited, round.states, expected, True, size)


def chosen(now: Snapshot, invited: list[str], available: list[str], earlier: Invitation | None) -> Invitation:
    """The caller's own choice."""
    round, everyone = round_after(now), sorted({*invited, *available})
    if earlier:
        round.states = earlier.states
    round.check_names(everyone)
    return Invitation(everyone, invited, round.states, len(invited), False)
