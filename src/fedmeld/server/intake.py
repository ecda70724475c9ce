"""Checking each update as it arrives. A bad one is rejected with its reason, and the round goes on."""

import os
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, ValuesView
from typing import Any

from fedmeld.errors import InvalidValueError, RoundError
from fedmeld.models.budget import HELD_BYTES
from fedmeld.models.containers import Flat, flatten
from fedmeld.models.disk import Spool
from fedmeld.models.files import open_model
from fedmeld.rounds.round import Round
from fedmeld.rounds.screening import Entry, check_distinct_memory, checked_weight
from fedmeld.server.messages import Update, numeric
from fedmeld.steps.base import Work

HEAVIEST = 1e100
"""A weight above this could overflow a running sum."""
MOST_METRICS = 1000


class Intake:
    def __init__(self, round: Round, invited: Collection[str] | None) -> None:
        self.round, self.layout, self.invited, self.rejected = round, round.layout, invited, round.rejected
        self.names: dict[str, None] = {}
        """Everyone who replied, in order."""
        self.repeated: dict[str, str] = {}
        self.metrics: dict[str, dict[str, float]] = {}
        self._all_named = True

    def size(self) -> int:
        """The round's size: those invited, or else those who replied."""
        return len(self.names if self.invited is None else self.invited)

    def stream(self, updates: Iterable[Any]) -> Iterator[Entry]:
        """Entries in order of arrival. Each must be used before the next is drawn."""
        position = 0
        for update in updates:  # `enumerate` would keep the last update alive
            checked, position = self._check(update, position, Spool()), position + 1
            del update
            if checked:
                yield checked.pop()[0]

    def collect(self, updates: Iterable[Any]) -> list[Entry]:
        """All the entries, sorted by name if every update has one.

        A generator's items are copied: the first few hundred megabytes into memory, and the rest to disk.
        """
        spool, copy = Spool(HELD_BYTES), not isinstance(updates, list | tuple | deque | ValuesView)
        checked: list[tuple[Entry, Flat]] = []
        for position, update in enumerate(updates):
            pairs = self._check(update, position, spool)
            checked += [self._copied(entry, spool) for entry, _ in pairs] if copy else pairs
        if self._all_named:
            checked.sort(key=lambda pair: pair[0].name)
        check_distinct_memory([entry.name for entry, _ in checked], [flat for _, flat in checked])
        return [entry for entry, _ in checked]

    def _copied(self, entry: Entry, spool: Spool) -> tuple[Entry, Flat]:
        """A generator may reuse its item's memory, or its file, for the next."""
        copies = [spool.copy(tensor) for tensor in entry.tensors]
        return entry._replace(tensors=copies), Flat(self.layout.names, copies, None)

    def _check(self, given: Any, position: int, spool: Spool) -> list[tuple[Entry, Flat]]:
        update = given if isinstance(given, Update) else Update(given)
        name = str(position if update.client is None else update.client)
        if update.client is None and self.invited is not None and name not in self.invited:
            # Rejecting it would spend a private round on noise alone, and no log would say so.
            raise RoundError("Clients were invited by name, and an update has none. Give it: Update(…, client=name).")
        if name in self.names:
            self.repeated[name] = "its name is repeated; only its first update counts"
            return []
        self.names[name] = None
        self._all_named &= update.client is not None
        try:
            if self.invited is not None and name not in self.invited:
                raise InvalidValueError("it was not invited")
            if (weight := checked_weight(update.weight)) > HEAVIEST:
                raise InvalidValueError(f"its weight is above the limit of {HEAVIEST:g}")
            if isinstance(update.metrics, Mapping) and len(update.metrics) > MOST_METRICS:
                raise InvalidValueError(f"it reports more than the limit of {MOST_METRICS} metrics")
            model = update.model
            flat = open_model(model, spool).flat if isinstance(model, str | os.PathLike) else flatten(model)
            whole = self.layout.completed(flat, self.round.base or ()) if self.layout.local.indices else flat
            entry = Entry(name, self.layout.conform(whole), weight, self._work(update))
        except InvalidValueError as error:
            self.rejected[name] = str(error)[:500]
            return []
        if update.metrics is not None:
            self.metrics[name] = numeric(update.metrics)
        return [(entry, flat)]

    def _work(self, update: Update) -> Work | None:
        reported = {}
        for step in self.round.strategy.algorithms:
            for name in step.reports:
                value = getattr(update, name)
                reported[name] = numeric({name: value}).get(name, 0.0)
                if not 1e-30 < reported[name] < 1e30:
                    raise InvalidValueError(
                        f"{step.name} needs its local {name}, above zero, not {value!r:.40}; train with fedmeld.Client"
                    )
        return Work(lost_state=bool(update.lost_state), **reported) if reported else None
