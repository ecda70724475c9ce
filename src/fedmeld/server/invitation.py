"""Who may reply to the next round, and what that means for privacy."""

import secrets
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from fedmeld.checkpoints.snapshot import Snapshot
from fedmeld.errors import InvalidValueError
from fedmeld.server.state import setting_after
from fedmeld.steps.base import Context, State
from fedmeld.steps.sampling import Poisson, Uniform, places


class Invitation(NamedTuple):
    available: list[str]
    invited: list[str]
    states: Sequence[State]
    """The steps' states, once they have seen the names."""
    expected: float
    """The denominator under privacy."""
    ticket: str | None = None
    """Identifies a draw of the server's own, until it has been released."""
    size: int | None = None

    def known(self) -> dict[str, object]:
        """The fields of the round's `Setting` that it fixes."""
        return {
            "invited": set(self.invited),
            "states": self.states,
            "expected": self.expected,
            "available": len(self.available),
        }

    def answers(self, names: list[str], size: int | None) -> bool:
        return self.ticket is not None and (self.available, self.size) == (names, size)


def sorted_names(names: Iterable[str], method: str) -> list[str]:
    if isinstance(names, str | bytes) or not isinstance(names, Iterable):
        raise InvalidValueError(f"{method} takes a list of client names, not {names!r:.40}.")
    return sorted(set(map(str, names)))


def draw(now: Snapshot, names: list[str], size: int | None, barred: Collection[str]) -> Invitation:
    """All the names, or the sampler's choice of them. Places that only the barred could fill stay empty."""
    strategy, sampler, contexts = now.strategy, now.strategy.sampler, _introduced(now, now.states, names)
    if size is not None:
        sampler = type(sampler)(**dict(sampler) | {"size": size}) if sampler else Uniform(size=size)
    invited, expected = names, float(len(names))
    if barred:
        invited = [name for name in names if name not in barred]
    if sampler and barred and hasattr(sampler, "size"):  # a share is one of all the clients
        expected = places(sampler.size, len(names))
        sampler = sampler.model_copy(update={"size": expected})
    if sampler and invited:
        contexts[0].secret = strategy.privacy.secret("selection", now.round)
        invited = sorted(set(sampler.draw(invited, contexts[0])))
        expected = expected if barred and hasattr(sampler, "size") else len(invited)
    if isinstance(sampler, Poisson):
        expected = sampler.rate * (now.settings.population or len(names))
    return Invitation(names, invited, [context.state for context in contexts], expected, secrets.token_hex(8), size)


def chosen(now: Snapshot, invited: list[str], available: list[str], earlier: Invitation | None) -> Invitation:
    """The caller's own choice."""
    everyone = sorted({*invited, *available})
    contexts = _introduced(now, earlier.states if earlier else now.states, everyone)
    return Invitation(everyone, invited, [context.state for context in contexts], len(invited))


def _introduced(now: Snapshot, states: Sequence[State], names: list[str]) -> list[Context]:
    """The steps' contexts, once each has checked its settings against these clients."""
    setting = setting_after(now, states=states)
    setting.close(contexts := setting.contexts(), names, len(names))
    return contexts
