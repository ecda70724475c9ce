"""A test over rounds: after the model moves one way, an honest client asks for less of that move.

One that reverses its own delta, or the others', asks for more. What a client asks for is its delta's product with
the move, so the test takes two rounds in a row.
"""

import math
from collections.abc import Sequence

import numpy as np

from fedmeld.models.tensors import Array
from fedmeld.steps.base import State
from fedmeld.steps.roster import note, recall

FIRST_RATE = 0.2
_FORGETTING = 0.1


def note_asked(state: State, names: Sequence[str], asked: Array) -> None:
    """Keep each delta's product with this round's move, until the next round."""
    roster: State = {}
    note(roster, "asked", names, asked[: len(names)])  # grouped updates have no names
    state.update(asked=roster["asked"], askers=roster["clients"])


def rates_of_asking_for_more(state: State, names: Sequence[str], asks: Array) -> Array:
    """How often each client has lately done so, given each new delta's product with the last round's move."""
    if not names or "asked" not in state:
        return np.full(len(asks), FIRST_RATE)
    asked = recall({"clients": state["askers"], "asked": state["asked"]}, "asked", names, math.nan)
    rates = recall(state, "rates", names, FIRST_RATE)
    rates = np.where(np.isnan(asked), rates, rates + _FORGETTING * ((asks > asked) - rates))
    note(state, "rates", names, rates)
    return rates
