"""The one way into a round: reading each update, whatever its form, and running the checks on it."""

import logging
import math
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, ValuesView
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fedmeld.cohort.cohort import Cohort, Space
from fedmeld.cohort.passes import Point, Rows
from fedmeld.errors import BadValuesError, InvalidValueError, MismatchError, ModelError, RoundError
from fedmeld.files.disk import Spool
from fedmeld.files.models import read_flat
from fedmeld.models.budget import HELD_BYTES
from fedmeld.models.containers import Flat
from fedmeld.models.naming import plain_names
from fedmeld.models.tensors import Array, Moved, Tensor, read_range
from fedmeld.round import checks, facts
from fedmeld.round.checks import CHECKS, COMPARISONS, Entry, Measured
from fedmeld.round.setting import Setting
from fedmeld.round.signs import Sampled
from fedmeld.round.update import Update

AT_HAND = list, tuple, deque, ValuesView, set
"""Collections whose items stay as they are. Any other iterable may reuse one item's memory for the next."""


class Policy(NamedTuple):
    """What a flaw in one update does. By default the update is rejected, and the round goes on."""

    raises: bool = False
    """Any flaw but bad values raises."""
    raises_on_values: bool = False
    like: str | None = None
    """The model that the layout came from, to name in an error."""


class Admitted(NamedTuple):
    """The updates that may enter a round, and what is known of the others."""

    entries: Sequence[Entry]
    rows: Rows
    """Their trained tensors: as deltas if all were sent so, and else as models."""
    centre: Point | None
    """What is subtracted from a row to give its delta."""
    norms: Array | None
    """None if no pass has read them yet. The rule's own passes then notice bad values."""
    scores: Mapping[str, float]
    rejected: Mapping[str, str]
    repeated: Mapping[str, str]
    replied: Collection[str]
    size: int
    """Those invited, or else those who replied."""

    def cohort(self, setting: Setting) -> Cohort:
        weighs, layout = setting.strategy.rule.uses_weights(), setting.layout
        weights = np.array([entry.weight for entry in self.entries]) if weighs else np.ones(len(self.entries))
        space = Space(setting.passes, self.centre, lambda: layout.layers)
        return Cohort(self.rows, space, weights, [entry.name for entry in self.entries], norms=self.norms)


class Intake:
    """For one round. An update may be an `Update`, its bytes, or a bare model: in memory, or the path of a file."""

    def __init__(self, setting: Setting, policy: Policy = Policy(), rejected: Mapping[str, str] | None = None) -> None:  # noqa: B008
        """`rejected` are clients who are already known to have no update, with the reasons."""
        self.setting, self.policy = setting, policy
        self._rejected = dict(rejected or {})
        self.sampled: Sampled | None = None
        """If set, it takes a sample of each update that passes the checks."""
        self._repeated: dict[str, str] = {}
        self._scores: dict[str, float] = {}
        self._replied: dict[str, None] = {}
        self._all_named = self._frozen_kept = True

    def admit(self, updates: Iterable[Any], measure: bool = True) -> Admitted:
        """All the updates at once. A generator's are copied, to disk once they pass a few hundred megabytes.

        With `measure`, one pass takes the norms and so finds bad values.
        """
        spool, at_hand, entries, models = Spool(HELD_BYTES), isinstance(updates, AT_HAND), [], []
        for position, update in enumerate(updates):
            if read := self._read(update, position, spool):
                entries.append(read[0] if at_hand else self._copied(read[0], spool))
                models.append(read[1] if at_hand else None)
        if at_hand:
            checks.check_separate([entry.name for entry in entries], models)  # type: ignore[arg-type]
        if self._all_named and self.setting.remembers:  # so that the order of arrival changes no bit
            entries.sort(key=lambda entry: entry.name)
        return self.screened(self._in_agreement(entries), measure)

    def admit_fitted(
        self, names: Sequence[str], models: Sequence[Flat], weights: Sequence[Any], measure: bool
    ) -> Admitted:
        """As `admit`, but quicker, for models with different names that are known to have exactly the layout."""
        setting, entries, self._replied = self.setting, [], dict.fromkeys(names)
        for name, model, weight in zip(names, models, weights, strict=True):
            try:
                entry = Entry(name, model.tensors, None, checks.checked_weight(weight, math.inf))
                for check in CHECKS:
                    check(entry, setting)
                entries.append(entry)
            except InvalidValueError as error:
                self._refuse(name, error)
        checks.check_separate(names, models)
        return self.screened(entries, measure)

    def one_by_one(self, updates: Iterable[Any]) -> Iterator[Admitted]:
        """Each update on its own, in order of arrival. It must be used before the next is drawn."""
        position = 0
        for update in updates:  # `enumerate` would keep the last update alive
            waiting, position = [self._read(update, position, Spool())], position + 1
            del update
            if waiting[0]:
                yield self.screened(waiting.pop()[:1])  # type: ignore[index]

    def screened(self, entries: Sequence[Entry], measure: bool = True) -> Admitted:
        """Without those whose values, norms or validation scores rule them out."""
        setting, norms = self.setting, None
        are_deltas = bool(entries) and all(entry.deltas for entry in entries)
        centre, rows = None if are_deltas else setting.origin, self._rows(entries, are_deltas)

        def leave_out(flaws: Mapping[int, str], kind: type[InvalidValueError]) -> None:
            nonlocal entries, rows, norms
            if flaws:
                for row, flaw in flaws.items():
                    self._refuse(entries[row].name, kind(flaw))
                kept = [row for row in range(len(entries)) if row not in flaws]
                entries, norms = [entries[row] for row in kept], None if norms is None else norms[kept]
                rows = self._rows(entries, are_deltas)

        if entries and (measure or setting.layout.buffers.size):
            with np.errstate(all="ignore"):
                squares = setting.passes.squared_norms(rows, centre) if measure else None
                norms = None if squares is None else np.sqrt(squares)
                leave_out(checks.bad_values(setting, [entry.tensors for entry in entries], squares), BadValuesError)
                for compare in COMPARISONS:
                    if entries and norms is not None:
                        flaws = dict(compare(Measured(entries, rows, centre, norms), setting))
                        # A few may be attackers, who must not stop a merge that defends. More are a mistake.
                        few = bool(flaws) and setting.strategy.defends and 2 * len(flaws) < len(entries)
                        leave_out(flaws, BadValuesError if few else ModelError)
        if setting.validate:
            self._scores.update((entry.name, setting.validate(entry.tensors)) for entry in entries)
            unscored = [row for row, entry in enumerate(entries) if not math.isfinite(self._scores[entry.name])]
            leave_out(dict.fromkeys(unscored, "its validation score is not finite"), BadValuesError)
        if self.sampled and norms is not None:
            self.sampled.add(entries, norms)
        size = len(self._replied if setting.invited is None else setting.invited)
        return Admitted(
            entries, rows, centre, norms, self._scores, self._rejected, self._repeated, self._replied.keys(), size
        )

    def _in_agreement(self, entries: list[Entry]) -> list[Entry]:
        """Under privacy there is no vote, since one client could then shut out another."""
        stated = self.setting.strategy.privacy.withhold([entry.about for entry in entries], [])
        outvoted = dict(facts.outvoted(stated, self.setting.layout)) if any(stated) else {}
        for row, difference in outvoted.items():
            self._refuse(entries[row].name, ModelError(difference))
        return [entry for row, entry in enumerate(entries) if row not in outvoted]

    def _rows(self, entries: Sequence[Entry], are_deltas: bool) -> Rows:
        models = [entry.deltas or () for entry in entries] if are_deltas else [entry.tensors for entry in entries]
        return self.setting.rows(self.setting.layout.trained, models)

    def _read(self, given: Any, position: int, spool: Spool) -> tuple[Entry, Flat] | None:
        setting, from_afar = self.setting, isinstance(given, (bytes, bytearray, memoryview))
        try:
            update = given if isinstance(given, Update) else Update.from_bytes(given) if from_afar else Update(given)
        except ModelError as error:
            self._replied[f"bytes {position}"] = None
            self._refuse(f"bytes {position}", error)
            return None
        name = str(position if update.client is None else update.client)
        invited = setting.invited is None or name in setting.invited
        if update.client is None and not invited and not from_afar:
            # Rejecting it would spend a private round on noise alone, and no log would say so.
            raise RoundError("Clients were invited by name, and an update has none. Give it: Update(…, client=name).")
        if name in self._replied:
            self._repeated[name] = "its name is repeated; only its first update counts"
            return None
        self._replied[name] = None
        self._all_named &= update.client is not None
        try:
            if not invited:
                raise InvalidValueError("it was not invited")
            weight = checks.checked_weight(update.weight, checks.HEAVIEST if setting.remembers else math.inf)
            metrics = checks.NOTHING if update.metrics is None else checks.checked_metrics(update.metrics)
            extras = checks.checked_extras(update, setting) if setting.strategy.extras else checks.NOTHING
            sent = update.model if update.delta is None else update.delta
            model = sent if type(sent) is Flat else read_flat(sent, spool)
            entry = Entry(name, *self._tensors(model, update), weight, metrics, extras, update.round)
            if update.about or model.about or model.module is not None:
                entry.about = checks.checked_facts(update, model)
                if (tensors := facts.rescaled(entry.tensors, entry.about, setting.layout)) is not entry.tensors:
                    entry.tensors, entry.deltas = tensors, None
            for check in CHECKS:
                check(entry, setting)
        except InvalidValueError as error:
            self._refuse(name, error)
            return None
        return entry, model

    def _tensors(self, model: Flat, update: Update) -> tuple[list[Tensor], list[Tensor] | None]:
        """The client's whole model in the layout's order, and its delta if it sent one."""
        setting, layout = self.setting, self.setting.layout
        unchanged = checks.checked_unchanged(update.unchanged)
        if update.delta is not None:
            if setting.base is None:
                raise InvalidValueError("it is a delta, so it needs the base model that it was taken from")
            zeros = [
                np.broadcast_to(np.zeros((), dtype), shape)
                for shape, dtype in zip(layout.shapes, layout.dtypes, strict=True)
            ]
            deltas = layout.arrange(model, zeros, unchanged)
            layout.check_dtypes(deltas)
            self._notice_changes_to_frozen(model, zeros)
            return self._moved(deltas), deltas
        tensors = layout.arrange(model, setting.kept, unchanged)
        layout.check_dtypes(tensors)
        self._notice_changes_to_frozen(model, setting.kept)
        return tensors, None

    def _moved(self, deltas: Sequence[Tensor]) -> list[Tensor]:
        base, layout = self.setting.base or (), self.setting.layout
        tensors: list[Tensor] = list(map(Moved, base, deltas))
        for index in layout.kept:
            tensors[index] = base[index]
        return tensors

    def _copied(self, entry: Entry, spool: Spool) -> Entry:
        layout, sent = self.setting.layout, entry.deltas or entry.tensors
        spared = {*layout.kept, *layout.ties}
        copies = [tensor if index in spared else spool.copy(tensor) for index, tensor in enumerate(sent)]
        copies = [copies[layout.ties.get(index, index)] for index in range(len(copies))]
        return (
            replace(entry, tensors=self._moved(copies), deltas=copies)
            if entry.deltas
            else replace(entry, tensors=copies)
        )

    def _notice_changes_to_frozen(self, model: Flat, expected: Sequence[Tensor]) -> None:
        """By each tensor's first value, since a frozen model is often far larger than what is trained."""
        setting, layout = self.setting, self.setting.layout
        if not (layout.frozen.size and self._frozen_kept and plain_names(model.names) == plain_names(layout.names)):
            return None
        for index in setting.strategy.privacy.withhold(layout.frozen.indices, []):
            own, given = expected[index], model.tensors[index]
            if (
                0 not in own.shape
                and given.dtype == own.dtype
                and given.shape == own.shape
                and (first := read_range(given, 0, 1)) != read_range(own, 0, 1)
                and not np.isnan(first)  # as the delta of a mask of −inf is
            ):
                self._frozen_kept = False
                message = "A client changed %r, which is frozen and stays as it is. To merge it, name it in trained=."
                return logging.getLogger("fedmeld").warning(message, layout.names[index])
        return None

    def _refuse(self, name: str, error: InvalidValueError) -> None:
        policy = self.policy
        if policy.raises_on_values if isinstance(error, BadValuesError) else policy.raises:
            against = f" (compared with {policy.like!r})" if isinstance(error, MismatchError) and policy.like else ""
            raise type(error)(f"Model {name!r}: {str(error).removesuffix('.')}{against}.") from error.__cause__
        self._rejected[name] = str(error)[:500]
