"""Checking what a server is given at the start, and the state that its steps leave."""

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from fedmeld.checkpoints.snapshot import Settings, Snapshot
from fedmeld.errors import CheckpointError, InvalidValueError, ModelError, RoundError, StrategyError, listing
from fedmeld.models.containers import Flat, Model, flatten, form_of
from fedmeld.models.layout import Layout
from fedmeld.models.tensors import Array, Tensor, is_floating, read_whole
from fedmeld.rounds.round import Round
from fedmeld.rounds.screening import check_finite, check_private_layout, checked_seed
from fedmeld.steps.base import State
from fedmeld.strategy import Strategy


def first_snapshot(model: Model, strategy: Strategy, buffers: Iterable[str | int], settings: Settings) -> Snapshot:
    try:
        flat = flatten(model)
        layout = strategy.layout(flat, buffers)
    except ModelError as error:
        raise ModelError(f"The initial model: {error}.") from error.__cause__
    tensors = layout.copy(flat.tensors)
    check_finite(layout, tensors, "The initial model")
    check_private_layout(strategy, layout)
    return Snapshot(
        secrets.token_hex(8), 0, strategy, _checked(settings, strategy), layout, form_of(flat.container),
        tensors, _master(layout, tensors), [{} for _ in strategy.steps], {},
    )  # fmt: skip


def round_after(now: Snapshot) -> Round:
    seed, population = now.settings.seed, now.settings.population
    return Round(now.strategy, now.layout, now.tensors, now.master, now.round, now.states, seed, population=population)


def _master(layout: Layout, tensors: Sequence[Array]) -> Array | None:
    trained = layout.trained
    if any(dtype.itemsize == 2 for dtype, _ in trained.runs):  # small steps would round away in 16 bits
        return np.concatenate([run.astype(trained.precision) for run in trained.pack(tensors)])
    return None


def with_model(snapshot: Snapshot, model: Model) -> Snapshot:
    """The snapshot with a copy of another model, in the dtypes of its own."""
    layout = snapshot.layout
    try:
        tensors = whole_counters(layout, layout.arrange(flatten(model)))
        layout.check_dtypes(tensors)
    except ModelError as error:
        raise ModelError(f"The new global model: {error}.") from None
    copies = layout.copy(tensors)
    check_finite(layout, copies, "The new global model")
    return replace(snapshot, tensors=copies, master=_master(layout, copies))


def whole_counters(layout: Layout, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Arithmetic on a whole model leaves its integer tensors as floats. These are rounded back."""
    restored = list(tensors)
    for index, (tensor, dtype) in enumerate(zip(tensors, layout.dtypes, strict=True)):
        if is_floating(tensor.dtype) and not is_floating(dtype):
            rounded = np.asarray(np.rint(read_whole(tensor)))
            with np.errstate(invalid="ignore"):
                cast = rounded.astype(dtype)
            restored[index] = cast if np.array_equal(cast, rounded) else tensor
    return restored


def continued(saved: Snapshot, wanted: Snapshot, folder: object) -> Snapshot:
    """The saved round with today's `keep`, `min_updates` and container. Everything else must be as it was."""
    if difference := _difference(saved, wanted):
        raise CheckpointError(f"Cannot resume the run in {folder}: {difference}.")
    form = wanted.form if saved.layout.names == wanted.layout.names else saved.form
    return replace(saved, settings=wanted.settings, form=form)


def _difference(saved: Snapshot, wanted: Snapshot) -> str | None:
    old, new = saved.layout, wanted.layout
    if saved.strategy != wanted.strategy:
        return f"its strategy is {str(saved.strategy)!r}, not {str(wanted.strategy)!r}"
    try:
        old.arrange(Flat(new.names, list(wanted.tensors), None))
    except ModelError as error:
        return f"the model given differs from the saved one: {error}"
    dtypes = dict(zip(new.names, new.dtypes, strict=True))
    for name, dtype in zip(old.names, old.dtypes, strict=True):
        if dtypes[name] != dtype:
            return f"its tensor {name!r} is {dtype}, not {dtypes[name]}"
    if odd := {old.names[k] for k in old.buffers.indices} ^ {new.names[k] for k in new.buffers.indices}:
        return f"{listing(sorted(odd))} is a buffer in one model and trained in the other"
    for name in ("seed", "population"):
        if (was := getattr(saved.settings, name)) != (given := getattr(wanted.settings, name)):
            return f"its {name} is {was}, not {given}"
    return None


def _checked(settings: Settings, strategy: Strategy) -> Settings:
    population = None if settings.population is None else _count("population", settings.population)
    min_updates, keep = _count("min_updates", settings.min_updates), settings.keep
    if privacy := strategy.privacy:
        if min_updates > 1:
            raise StrategyError("Under privacy a short round must still be noised and released; drop min_updates.")
        if keep and keep.metric not in (None, "score") and not privacy.release_metrics:
            raise StrategyError(
                f"Keeping the best round by {keep.metric!r} would release an un-noised metric of the clients. "
                "Use the server's own 'score', or private_mean(release_metrics=True)."
            )
    return replace(settings, seed=checked_seed(settings.seed), population=population, min_updates=min_updates)


def _count(name: str, value: object) -> int:
    if not isinstance(value, int | np.integer) or not 1 <= value < 2**63:
        raise InvalidValueError(f"{name} must be a whole number from 1 up, not {value!r:.40}.")
    return int(value)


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
