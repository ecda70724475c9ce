"""Checking what a server is given at the start, and the state that its steps leave."""

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from fedmeld.checkpoints.snapshot import Settings, Snapshot
from fedmeld.errors import InvalidValueError, ModelError, RoundError, StrategyError
from fedmeld.models.containers import Model, flatten, form_of
from fedmeld.rounds.screening import check_finite, check_private_layout, checked_seed
from fedmeld.steps.base import State
from fedmeld.strategy import Strategy


def first_snapshot(model: Model, strategy: Strategy, buffers: Iterable[str | int], settings: Settings) -> Snapshot:
    try:
        flat = flatten(model)
        layout = strategy.layout(flat, buffers)
    except ModelError as error:
        raise ModelError(f"The initial model: {error}.") from error.__cause__
    tensors, trained = layout.copy(flat.tensors), layout.trained
    check_finite(layout, tensors, "The initial model")
    check_private_layout(strategy, layout)
    master = None
    if any(dtype.itemsize == 2 for dtype, _ in trained.runs):  # small steps would round away in 16 bits
        master = np.concatenate([run.astype(trained.precision) for run in trained.pack(tensors)])
    return Snapshot(
        secrets.token_hex(8), 0, strategy, _checked(settings, strategy), layout, form_of(flat.container),
        tensors, master, [{} for _ in strategy.steps], {},
    )  # fmt: skip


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
    if not isinstance(value, int | np.integer) or value < 1:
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
