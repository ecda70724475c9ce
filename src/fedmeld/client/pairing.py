"""Matching a server's instructions to the model that a client holds."""

from dataclasses import replace
from typing import NamedTuple

from fedmeld.errors import MismatchError
from fedmeld.models.containers import Flat, positions
from fedmeld.models.layout import Layout
from fedmeld.models.naming import plain_names
from fedmeld.models.roles import Declared, Roles, roles_of
from fedmeld.round.instructions import Instructions
from fedmeld.strategy import Strategy, StrategyLike

type Told = Instructions | bytes | StrategyLike | None
"""A server's instructions. Unless the strategy has SCAFFOLD, the strategy itself will do."""


class Paired(NamedTuple):
    told: Instructions
    """With the indices of the client's model, and the server's names in that order."""
    places: list[int]
    """The client's index for each of the server's tensors."""
    fixed: set[int]
    """The tensors that the client's own model freezes."""
    from_server: bool
    """False if only a strategy was given."""


def paired(given: Told, model: Flat) -> Paired:
    """Tensors pair by name, whatever wraps a module, or by place if either side has no names."""
    from_server = isinstance(given, Instructions | bytes)
    if isinstance(given, Instructions | bytes):
        told = given if isinstance(given, Instructions) else Instructions.from_bytes(given)
        roles = Roles() if model.module is None else roles_of(model, Declared(), find_masks=False)
    else:
        strategy = Strategy.of(given or "mean")
        roles = strategy.layout(model).roles
        told = Instructions.of(strategy, Layout.of(model, roles._replace(frozen=frozenset())), 0, {})
    places = _places(told.names, model.names)
    names = tuple(name for _, name in sorted(zip(places, told.names, strict=True)))
    trained, local, frozen = ([places[index] for index in part] for part in (told.trained, told.local, told.frozen))
    ties = {places[index]: places[first] for index, first in told.ties.items()}
    fixed = {index for index, name in enumerate(model.names) if name in roles.frozen}
    return Paired(
        replace(told, names=names, trained=trained, local=local, frozen=frozen, ties=ties), places, fixed, from_server
    )


def _places(theirs: tuple[str, ...], ours: tuple[str, ...]) -> list[int]:
    if set(theirs) != set(ours):
        theirs, ours = plain_names(theirs), plain_names(ours)
    if set(theirs) == set(ours):
        places = {name: place for place, name in enumerate(ours)}
        return [places[name] for name in theirs]
    if len(theirs) != len(ours) or positions(len(ours)) not in (theirs, ours):
        odd = min(set(theirs).symmetric_difference(ours))
        raise MismatchError(
            f"The client's model has {len(ours)} tensors and the server's {len(theirs)}; only one has {odd!r}."
        )
    return list(range(len(ours)))
