"""A real device as a block of one. Its stored vectors say what they hold, since its model's roles may change."""

import json
import math
import re
from itertools import accumulate
from typing import Any

import numpy as np

from fedmeld.checkpoints.format_1 import unnamed_batch_norms
from fedmeld.client.learner import Feed, Learner
from fedmeld.client.loop import PERSONAL, Clients
from fedmeld.client.pairing import Paired
from fedmeld.client.plan import Plan
from fedmeld.errors import StrategyError
from fedmeld.models.naming import plain_names
from fedmeld.models.statistics import statistics_of
from fedmeld.models.tensors import Array, is_floating
from fedmeld.steps.base import State

_CONTENTS = ".contents"
_FORMAT_1_STATISTIC = re.compile(
    r"(running_mean|running_var|moving_mean|moving_variance)(:0)?$|(^|[./])batch_stats[./]"
)

type Contents = list[list[Any]]
"""The name and size of each tensor in a vector."""


class Device(Clients):
    def __init__(self, learner: Learner, feed: Feed, plan: Plan, pairing: Paired, state: State) -> None:
        self.pairing, told, packing = pairing, pairing.told, learner.packing
        start = packing.pack(packing.model.tensors)
        super().__init__(learner, feed, plan, told.algorithms, start, told.round, [state], [told.arrays])

    def store(self, key: str, vectors: Array) -> None:
        state, before = self.states[0], self.states[0].get(key)
        super().store(key, vectors)
        if state.get(key) is not before and (tensors := self._tensors(key, vectors)):
            state[key + _CONTENTS] = np.frombuffer(json.dumps(self._contents(tensors)).encode(), np.uint8)

    def stacked(self, key: str, default: Array) -> Array:
        """Tensor by tensor. One that was frozen when the vector was stored takes its default."""
        state, tensors = self.states[0], self._tensors(key, default)
        if key not in state or not tensors:
            return super().stacked(key, default)
        wanted, known = self._contents(tensors), self._contents(list(range(len(self.packing.names))))
        if key + _CONTENTS in state:
            stored = json.loads(state[key + _CONTENTS].tobytes())
        else:
            stored = self._format_1_contents(key, len(state[key]))
        had, wants = _slices(stored), _slices(wanted)
        if had.keys().isdisjoint(name for name, _ in known) and list(had.values()) == list(wants.values()):
            return super().stacked(key, default)  # the same tensors, in a container with other names
        fits = set(map(tuple, stored)) <= set(map(tuple, known)) and sum(size for _, size in stored) == state[key].size
        if not fits or (key == PERSONAL and not had.keys() >= wants.keys()):
            raise StrategyError(f"The client's state {key!r} was made for another model or other personal layers.")
        vectors = default.copy()
        for name in wants.keys() & had.keys():
            vectors[0, wants[name]] = state[key][had[name]]
        return vectors

    def _tensors(self, key: str, vectors: Array) -> list[int]:
        """Those that such a vector is made of, if it is the personal, the shared or the whole model."""
        packing = self.packing
        for part in [packing.local] if key == PERSONAL else [slice(0, packing.size), packing.shared]:
            if vectors.shape[1:] == (part.stop - part.start,):
                return [index for index, at in packing.places.items() if part.start <= at.start < at.stop <= part.stop]
        return []

    def _contents(self, tensors: list[int]) -> Contents:
        names = plain_names(self.packing.names)
        return [[names[index], math.prod(self.packing.shapes[index])] for index in tensors]

    def _format_1_contents(self, key: str, length: int) -> Contents:
        """The first release had every name of every tensor in its vectors, and took frozen ones for trained."""
        told, packing, model = self.pairing.told, self.packing, self.packing.model
        trained, local = told.trained, told.local
        if told.frozen or told.ties or not told.round:  # or else the run is one of that release, and has its roles
            buffers = set(filter(_FORMAT_1_STATISTIC.search, model.names))
            buffers |= {model.names[k] for run in unnamed_batch_norms(model) for k in run[-3:]}
            buffers |= set(dict(model.module.named_buffers(remove_duplicate=False)) if model.module is not None else ())
            found = statistics_of(model).names
            merged, personal = set(trained) - self.pairing.fixed, set(local)
            frozen = self.pairing.fixed.union(told.frozen)

            def was_trained(index: int) -> bool:
                first, name = packing.firsts[index], model.names[index]
                unknown_then = (first in frozen or name in found) and name not in buffers and first not in personal
                return first in merged or (unknown_then and is_floating(packing.dtypes[index]))

            in_order = sorted(self.pairing.places, key=lambda index: packing.dtypes[index].name)
            trained, local = list(filter(was_trained, in_order)), [k for k in in_order if packing.firsts[k] in personal]
        rest = sorted(set(range(len(model.names))).difference(trained, local))
        shared = self._contents(trained)
        if key != PERSONAL and sum(size for _, size in shared) == length:
            return shared
        return self._contents(local if key == PERSONAL else [*trained, *local, *rest])


def _slices(contents: Contents) -> dict[str, slice]:
    stops = accumulate(size for _, size in contents)
    return {name: slice(stop - size, stop) for (name, size), stop in zip(contents, stops, strict=True)}
