"""A few figures on each update, from a small fixed sample of its coordinates. `evidence` weighs them over rounds."""

import hashlib
import math
from collections.abc import Collection, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from fedmeld.models.layout import Part
from fedmeld.models.tensors import FLOAT64, Array, Tensor, read_range
from fedmeld.round.checks import Entry

SKETCH_BITS = 64

_RUNS, _RUN = 128, 4
_PANEL = 128  # more clients than this are compared in groups, so that time stays linear
_SAME_WAY = 0.95


class Signs(NamedTuple):
    """Of one update. It goes into the history as a list."""

    norm: float
    weight: float
    """Its weight over the round's median."""
    agreement: float
    """Its cosine with the sum of the others, without any minority that points the same way as it does."""
    wide_agreement: float
    """The same, also without the third that oppose it most, who may be doing so to frame it."""
    likeness: float
    """How far beyond chance it resembles the others, in either direction or in the coordinates that it changes."""
    sketch: str
    """Its side of 64 fixed hyperplanes, in hexadecimal. That gives its angle to the client's earlier updates."""


class Sampled:
    """The samples of a round's deltas. Each client takes a kilobyte."""

    def __init__(self, part: Part, base: Sequence[Tensor]) -> None:
        self._places = _places(part)
        self._origin = self._read(base)
        self._directions: dict[str, bytes] = {}
        self._sizes: dict[str, tuple[float, float]] = {}

    def add(self, entries: Sequence[Entry], norms: Array) -> None:
        for first in range(0, len(entries), _PANEL):
            some = entries[first : first + _PANEL]
            deltas = np.array([self._read(entry.deltas or entry.tensors) for entry in some])
            deltas[[not entry.deltas for entry in some]] -= self._origin
            packed = (_unit(deltas) * 32767).astype(np.int16)
            for entry, norm, row in zip(some, norms[first : first + _PANEL].tolist(), packed, strict=True):
                self._directions[entry.name], self._sizes[entry.name] = row.tobytes(), (norm, entry.weight)

    def _read(self, model: Sequence[Tensor]) -> Array:
        pieces = [_picked(model[index], places) for index, places in self._places]
        return np.concatenate(pieces, dtype=FLOAT64, casting="unsafe") if pieces else np.zeros(1)

    def signs(self, distrusted: Collection[str], seed: Sequence[int]) -> dict[str, Signs]:
        """The `distrusted` are measured against the others, and nobody against them."""
        names, found = sorted(self._sizes), dict[str, Signs]()
        panels = [names]
        if len(names) > _PANEL:  # at random, or attackers could choose names that make them a panel's majority
            order = np.random.default_rng(seed).permutation(len(names))
            panels = [[names[k] for k in part] for part in np.array_split(order, -(-len(names) // _PANEL))]
        for panel in panels if names else ():
            packed = np.frombuffer(b"".join(map(self._directions.__getitem__, panel)), np.int16)
            norms, weights = np.array([self._sizes[name] for name in panel]).T
            trusted = np.array([name not in distrusted for name in panel])
            directions = packed.reshape(len(panel), -1) * np.float32(1 / 32767)
            found.update(zip(panel, measured(directions, norms, weights, trusted), strict=True))
        return found


def measured(directions: Array, norms: Array, weights: Array, trusted: Array) -> list[Signs]:
    """From deltas of unit length, or zero, as rows."""
    size = directions.shape[1]
    trusted = trusted | ~trusted.any()
    cosines = (directions @ directions.T).astype(FLOAT64)
    # Lengths are capped, so that no one client decides the sum.
    pulls = np.minimum(_over_median(norms, trusted), 2) * trusted
    alike = (cosines > _SAME_WAY) & trusted
    others = np.where(alike & (2 * alike.sum(axis=1, keepdims=True) <= trusted.sum()), 0, pulls)
    np.fill_diagonal(others, 0)
    ranked = np.sort(cosines[:, trusted])[:, trusted.sum() // 3, None]
    mixes = np.array([others, others * (cosines >= ranked)])
    squares = (mixes @ cosines * mixes).sum(axis=2)
    agreements = (mixes * cosines).sum(axis=2) / np.sqrt(np.maximum(squares, 1e-6))

    changed = (np.abs(directions) > 0.5 / math.sqrt(size)).astype(np.float32)
    changed -= changed.mean(axis=1, keepdims=True)
    usual = trusted.astype(np.float32) @ changed - changed * trusted[:, None]
    likeness = np.maximum(np.einsum("ij,ij->i", _unit(changed), _unit(usual)), np.abs(agreements[0]))

    # In a model of a few numbers, honest updates are often opposite or alike by chance.
    angles = (
        np.vstack([agreements * (1 - 1 / size), np.maximum(likeness - 1 / math.sqrt(size), 0)]).clip(-1, 1).round(2)
    )
    sketches = np.packbits(directions @ _hyperplanes()[:size] > 0).tobytes().hex(" ", SKETCH_BITS // 8).split()
    figures = zip(norms.tolist(), _over_median(weights, trusted).tolist(), *angles.tolist(), sketches, strict=True)
    return [Signs(float(f"{norm:.3g}"), float(f"{weight:.3g}"), *rest) for norm, weight, *rest in figures]


def cosine_between(first: str, second: str) -> float:
    """Of two updates, from their sketches. It is good to about 0.2."""
    return math.cos(math.pi * (int(first, 16) ^ int(second, 16)).bit_count() / SKETCH_BITS)


def _over_median(values: Array, trusted: Array) -> Array:
    """All ones if the median is zero."""
    median = sorted(values[trusted].tolist())[trusted.sum() // 2]
    return np.minimum(values / median, 1e100) if median else np.ones(len(values))


def _unit(rows: Array) -> Array:
    lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows))[:, None]
    unit: Array = rows / np.where(lengths, lengths, 1)
    return unit


@cache
def _hyperplanes() -> Array:
    """From a hash, because stored sketches must outlive any change to NumPy's generators."""
    bits = np.unpackbits(np.frombuffer(hashlib.shake_128(b"sketch").digest(_RUNS * _RUN * SKETCH_BITS // 8), np.uint8))
    return bits.reshape(-1, SKETCH_BITS).astype(np.float32) * 2 - 1


@lru_cache(maxsize=8)
def _places(part: Part) -> list[tuple[int, Array]]:
    """The index of each tensor that the sample touches, and its places there."""
    places = np.arange(min(part.size, _RUNS * _RUN))
    if part.size > len(places):  # golden-ratio offsets, since even steps could always fall on the same column
        stretch = part.size // _RUNS
        offsets = (np.arange(_RUNS) * 0.6180339887 % 1 * (stretch - _RUN + 1)).astype(int)
        places = ((np.arange(_RUNS) * part.size // _RUNS + offsets)[:, None] + np.arange(_RUN)).ravel()
    pieces = np.split(places, places.searchsorted(part.starts[1:-1]))
    return [(k, own - start) for k, own, start in zip(part.indices, pieces, part.starts, strict=False) if len(own)]


def _picked(tensor: Tensor, places: Array) -> Array:
    if isinstance(tensor, np.ndarray):
        return tensor.take(places) if tensor.flags.c_contiguous and tensor.flags.aligned else tensor.flat[places]
    runs = np.split(places, np.flatnonzero(np.diff(places) > 4096) + 1)
    return np.concatenate([read_range(tensor, int(run[0]), int(run[-1]) + 1)[run - run[0]] for run in runs])
