"""One number for each client, in a step's state. State holds only arrays, so names go by their hashes."""

import hashlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from fedmeld.models.tensors import Array
from fedmeld.steps.base import State


def _keys(names: Sequence[str]) -> Array:
    digests = (hashlib.blake2b(name.encode(errors="surrogatepass"), digest_size=8).digest() for name in names)
    return np.frombuffer(b"".join(digests), ">u8").astype(np.uint64)


def recall(state: State, slot: str, names: Sequence[str], default: float) -> Array:
    if not len(state.get(slot, ())):
        return np.full(len(names), default)
    keys, known = _keys(names), state["clients"]
    places = known.searchsorted(keys).clip(max=len(known) - 1)
    return np.where(known[places] == keys, state[slot][places], default)


def note(state: State, slot: str, names: Sequence[str], values: ArrayLike) -> None:
    keys, numbers = _keys(names), np.broadcast_to(values, len(names))
    if slot in state:
        keys, numbers = np.concatenate([keys, state["clients"]]), np.concatenate([numbers, state[slot]])
    state["clients"], newest = np.unique(keys, return_index=True)
    state[slot] = numbers[newest]
