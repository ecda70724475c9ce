"""A server's state between rounds: making the first, resuming one, and giving it another model."""

import logging
import secrets
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from operator import is_
from typing import Any

import numpy as np

from fedmeld.checkpoints.snapshot import Settings, Snapshot
from fedmeld.errors import CheckpointError, InvalidValueError, ModelError, RoundError, StrategyError, listing
from fedmeld.files.models import load_flat
from fedmeld.models.containers import Model, flatten, form_of
from fedmeld.models.layout import Layout
from fedmeld.models.naming import matching
from fedmeld.models.roles import Declared, Roles
from fedmeld.models.tensors import Array, Tensor, is_floating
from fedmeld.privacy.mechanism import Books
from fedmeld.round.checks import check_finite
from fedmeld.round.setting import Setting
from fedmeld.specs.base import checked_count
from fedmeld.steps.base import Context, State
from fedmeld.strategy import Strategy

logger = logging.getLogger("fedmeld")


def first_snapshot(model: Model, strategy: Strategy, declared: Declared, settings: Settings, resumes: bool) -> Snapshot:
    """For a run that `resumes`, no role is inferred: it has its own, whatever would be made of its model today."""
    try:
        flat = load_flat(model)
        layout = Layout.of(flat, Roles(frozen=frozenset(flat.names))) if resumes else strategy.layout(flat, *declared)
    except ModelError as error:
        raise ModelError(f"The initial model: {error}.") from error.__cause__
    tensors = layout.copy(flat.tensors)
    check_finite(Setting(strategy, layout), tensors, "The initial model")
    if layout.buffers.size:
        strategy.privacy.check_statistics(layout.names[layout.buffers.indices[0]])
    return Snapshot(
        secrets.token_hex(8), 0, strategy, _checked(settings, strategy), layout, form_of(flat.container),
        tensors, _master(layout, tensors), [{} for _ in strategy.steps], {},
    )  # fmt: skip


@dataclass(frozen=True)
class _ServerSetting(Setting):
    books: Books | None = None
    absent: Collection[str] = ()
    """Clients that the caller expected, and knows to have no update."""

    def contexts(self, **known: Any) -> list[Context]:
        contexts = super().contexts(**known)
        contexts[-2 if self.strategy.optimizer else -1].books = self.books
        return contexts

    def close(self, contexts: Sequence[Context], names: Collection[str], size: int) -> None:
        clients = {*names, *self.absent} if self.invited is None else self.invited
        super().close(contexts, names, len(clients))
        if self.books:
            self.books.clients = clients


def setting_after(now: Snapshot, **known: Any) -> Setting:
    """That of the next round, with these further fields."""
    settings = now.settings
    known = {"states": now.states, "population": settings.population, "min_updates": settings.min_updates} | known
    return _ServerSetting(
        now.strategy, now.layout, now.tensors, now.tensors, settings.seed, True, now.round, now.master, **known
    )


def _master(layout: Layout, tensors: Sequence[Tensor]) -> Array | None:
    trained = layout.trained
    if any(dtype.itemsize == 2 for dtype, _ in trained.runs):  # small steps would round away in 16 bits
        return np.concatenate([run.astype(trained.precision) for run in trained.pack(tensors)])
    return None


def with_model(snapshot: Snapshot, model: Model) -> Snapshot:
    """The snapshot with a copy of another model, in the dtypes of its own."""
    layout = snapshot.layout
    try:
        tensors = layout.with_whole_counters(layout.arrange(load_flat(model)))
        layout.check_dtypes(tensors)
    except ModelError as error:
        raise ModelError(f"The new global model: {error}.") from None
    copies = layout.copy(tensors)
    check_finite(setting_after(snapshot), copies, "The new global model")
    return replace(snapshot, tensors=copies, master=_master(layout, copies))


def continued(saved: Snapshot, wanted: Snapshot, declared: Declared, folder: object) -> Snapshot:
    """The saved round with today's `keep`, `min_updates` and container. Its tensors keep their saved roles."""
    given = flatten(wanted.model())
    try:
        tensors = saved.layout.arrange(given)
        _check_same(saved, wanted, tensors, declared)
    except InvalidValueError as error:
        cause = f"the model given differs from the saved one: {error}" if isinstance(error, ModelError) else error
        raise CheckpointError(f"Cannot resume the run in {folder}: {cause}.") from None
    if saved.strategy != wanted.strategy:
        logger.warning("The run in %s goes on with the steps that it began with: %s.", folder, saved.strategy)
    in_order = len(tensors) == len(given.tensors) and all(map(is_, tensors, given.tensors))
    return replace(saved, settings=wanted.settings, form=wanted.form if in_order else saved.form)


def _check_same(saved: Snapshot, wanted: Snapshot, tensors: Sequence[Tensor], declared: Declared) -> None:
    layout = saved.layout
    if not wanted.strategy.continues(saved.strategy):
        raise InvalidValueError(f"its strategy is {str(saved.strategy)!r}, not {str(wanted.strategy)!r}")
    for name, dtype, tensor in zip(layout.names, layout.dtypes, tensors, strict=True):
        if tensor.dtype != dtype:
            raise InvalidValueError(f"its tensor {name!r} is {dtype}, not {tensor.dtype}")
    for patterns, role in zip(declared, ("statistic", "frozen", "trained"), strict=True):
        places = [layout.places[name] for name in matching(layout.names, patterns)]
        if odd := [
            k for k in places if is_floating(layout.dtypes[k]) and layout.role(k) not in (role, "local", "tied")
        ]:
            names = listing(sorted(layout.names[index] for index in odd))
            raise InvalidValueError(
                f"the saved role of {names} is not {role!r}, and a run keeps its buffers and frozen tensors"
            )
    for name in ("seed", "population"):
        if (was := getattr(saved.settings, name)) != (given := getattr(wanted.settings, name)):
            raise InvalidValueError(f"its {name} is {was}, not {given}")


def _checked(settings: Settings, strategy: Strategy) -> Settings:
    population = (
        None if settings.population is None else checked_count("population", settings.population, most=2**63 - 1)
    )
    min_updates, keep = checked_count("min_updates", settings.min_updates, most=2**63 - 1), settings.keep
    if min_updates > 1 and strategy.privacy.fixed_size:
        raise StrategyError("Under privacy a short round must still be noised and released; drop min_updates.")
    if keep and keep.metric not in (None, "score") and not strategy.privacy.releases_metrics:
        raise StrategyError(
            f"Keeping the best round by {keep.metric!r} would release an un-noised metric of the clients. "
            "Use the server's own 'score', or private_mean(release_metrics=True)."
        )
    return replace(
        settings, seed=checked_count("seed", settings.seed, 0), population=population, min_updates=min_updates
    )


def checked_states(strategy: Strategy, states: Sequence[State]) -> list[State]:
    """The states as finite, read-only arrays, so that a round that fails cannot have changed them."""
    checked = [{name: np.asarray(value) for name, value in state.items()} for state in states]
    for step, state in zip(strategy.steps, checked, strict=True):
        for name, array in state.items():
            if not isinstance(name, str) or array.dtype.kind not in "fiub":
                raise StrategyError(f"The state of {step.name} must be named arrays of numbers, and {name!r} is not.")
            # An optimiser's state was checked as it was made.
            if array.flags.writeable and step is not strategy.optimizer and not np.isfinite(array).all():
                raise RoundError(f"The state {name!r} of {step.name} would not be finite.")
            array.flags.writeable = False
    return checked
