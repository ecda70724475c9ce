"""A site's count of the noisy steps that it has taken on its records. It lives in the client's state."""

import numpy as np

from fedmeld.errors import InvalidValueError
from fedmeld.privacy.accounting import Ledger
from fedmeld.steps.base import State

KEY = "privacy.ledger"
NO_NOISE = 0.0, 1.0


def read(state: State) -> Ledger:
    rows = np.asarray(state.get(KEY, np.empty((0, 3))), np.float64)
    if rows.shape[1:] != (3,) or not (np.isfinite(rows) & (rows >= 0)).all():
        raise InvalidValueError("The privacy ledger in the client's state is damaged, so what was spent is unknown.")
    return {(noise, rate): int(count) for noise, rate, count in rows.tolist()}


def write(state: State, ledger: Ledger) -> None:
    state[KEY] = np.array([(*kind, count) for kind, count in ledger.items()], np.float64).reshape(-1, 3)


def charged(ledger: Ledger, noise: float, rate: float, steps: int) -> Ledger:
    return {**ledger, (noise, rate): ledger.get((noise, rate), 0) + steps}


def void(state: State) -> None:
    """Something leaves the site without noise."""
    write(state, {**read(state), NO_NOISE: 1})


def merge(state: State, other: State) -> None:
    """Take over whatever another copy of this state has counted since the two were the same."""
    ours, theirs = read(state), read(other)
    if theirs:
        write(state, {kind: max(ours.get(kind, 0), theirs.get(kind, 0)) for kind in {**ours, **theirs}})
