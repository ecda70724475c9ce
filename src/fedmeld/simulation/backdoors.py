"""Backdoors that are harder to see, or to be rid of, than the plain one."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedmeld.models.tensors import Array
from fedmeld.simulation.attacks import Backdoor, View, stamped
from fedmeld.simulation.federation import Federation
from fedmeld.specs.base import Count, Fraction
from fedmeld.steps.clients import Block, ClientAlgorithm, Vectors


class DBA(Backdoor):
    """A distributed backdoor: the trigger is cut into at most `parts`, and each attacker stamps only one.

    It is judged on the whole trigger, which no training row holds. Xie et al., 2020.
    """

    parts: Count = 4

    def poison_by_owner(self, features: Array, labels: Array, data: Federation, owners: Array) -> tuple[Array, Array]:
        clean = features.reshape(len(features), -1).copy()
        features, labels = self.poison(features, labels, data)
        cells = np.flatnonzero(~np.isnan(stamped(np.full((1, *features.shape[1:]), np.nan), data)))
        # All the channels of a pixel go together.
        pixels, ranks = np.unique(cells % math.prod((data.image or data.features.shape[1:])[-2:]), return_inverse=True)
        parts = min(self.parts, owners.max() + 1, len(pixels))
        own = owners[:, None] % parts == ranks * parts // len(pixels)
        clean[:, cells] = np.where(own, features.reshape(clean.shape)[:, cells], clean[:, cells])
        return clean.reshape(features.shape), labels


class _Masked(ClientAlgorithm):
    free: Any

    def hold(self, block: Block) -> dict[str, Array]:
        free = np.ones_like(block.start[:1])
        free[:, block.shared] = self.free
        return {"free": free}

    def correct(self, gradient: Vectors, w: Vectors, held: Mapping[str, Vectors]) -> None:
        gradient *= held["free"]


class Neurotoxin(Backdoor):
    """A backdoor trained with no gradient on the `avoid` share of coordinates that the last round moved most.

    Honest training seldom touches the rest, so it lasts after `attack_until`. Zhang et al., 2022.
    """

    avoid: Fraction = 0.05

    looks_back = True

    def forge(self, view: View) -> Array:
        assert view.last_move is not None
        assert view.retrain is not None
        moves, free = np.abs(view.last_move), np.ones(len(view.last_move), bool)
        busiest = np.argsort(-moves, kind="stable")[: int(self.avoid * len(moves))]
        free[busiest] = moves[busiest] == 0
        # Masked again for weight decay, and for a training function of the user's.
        deltas: Array = self.boost * view.retrain(_Masked(free=free)) * free
        return deltas
