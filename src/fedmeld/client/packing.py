"""What can change in a client's model, as one vector."""

import copy
import math
from collections.abc import Collection, Iterable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from fedmeld.models.containers import Flat, Model, form_of, rebuild
from fedmeld.models.layout import Layout
from fedmeld.models.roles import Roles
from fedmeld.models.tensors import FLOAT32, FLOAT64, Array, Tensor, is_floating, read_whole, to_torch
from fedmeld.round.instructions import Instructions
from fedmeld.steps.clients import Vectors


class Packing:
    """First the tensors that the strategy merges, in the server's order; then local ones; then the rest.

    Statistics and counters are in the vector too. Their gradient is zero, and a forward pass updates them.
    Frozen tensors are outside it, and the names of a tied tensor share one place.
    """

    def __init__(self, model: Flat, told: Instructions, fixed: Collection[int] = ()) -> None:
        """`told` is in the model's order. `fixed` are further tensors to leave outside."""
        self.model, self.names, self.ties, self.frozen = model, model.names, told.ties, set(told.frozen)
        self.shapes, self.dtypes = [t.shape for t in model.tensors], [t.dtype for t in model.tensors]
        self.firsts = [told.ties.get(index, index) for index in range(len(self.names))]
        trained = [index for index in told.trained if index not in fixed]
        rest = set(self.firsts).difference(told.trained, told.local, told.frozen, fixed)
        self.order = [*trained, *told.local, *sorted(rest)]
        """The tensors in the vector."""
        starts = list(accumulate((math.prod(self.shapes[index]) for index in self.order), initial=0))
        self.places = {index: slice(starts[k], starts[k + 1]) for k, index in enumerate(self.order)}
        self.size, self.shared = starts[-1], slice(0, starts[len(trained)])
        self.local = slice(self.shared.stop, starts[len(trained) + len(told.local)])
        spared = self.frozen.union(told.local)
        self.sent = [index for index, first in enumerate(self.firsts) if first not in spared]
        """The tensors that the server expects."""
        self.dtype = FLOAT64 if any(_needs_float64(model.tensors[index]) for index in self.order) else FLOAT32

    def pack(self, tensors: Sequence[Tensor]) -> Array:
        vector = np.empty(self.size, self.dtype)
        for index, view in self.split(vector).items():
            view[...] = read_whole(tensors[index])
        return vector

    def arrange(self, model: Flat, unchanged: Collection[str] = (), w: Array | None = None) -> list[Tensor]:
        """The tensors of a like model, which may lack those outside the vector, and those `unchanged` since `w`."""
        outside = frozenset(n for n, first in zip(self.names, self.firsts, strict=True) if first not in self.places)
        own = self.tensors(w) if unchanged and w is not None else self.model.tensors
        return Layout.of(self.model, Roles(frozen=outside)).arrange(model, own, unchanged)

    def split(self, vectors: Vectors) -> dict[int, Vectors]:
        """A view of each tensor by its index in the model, after any leading axis of clients."""
        lead = tuple(vectors.shape[:-1])
        return {index: vectors[..., at].reshape(lead + self.shapes[index]) for index, at in self.places.items()}

    def tensors(self, vector: Array, indices: Iterable[int] | None = None) -> list[Array]:
        """These tensors, or all, in their own dtypes. They may be views of the vector or of the model."""
        own = {index: view.astype(self.dtypes[index], copy=False) for index, view in self.split(vector).items()}
        firsts = self.firsts if indices is None else [self.firsts[index] for index in indices]
        own |= {index: read_whole(self.model.tensors[index]) for index in firsts if index not in own}
        return [own[index] for index in firsts]

    def rebuilt(self, vector: Array) -> Model:
        """A whole model in a container like the one given, which shares no memory."""
        return rebuild(form_of(self.model.container), copy.deepcopy(self.tensors(vector)))

    def load(self, vector: Array, module: Any) -> None:
        """Put the vector into a torch module."""
        inside = [index for index, first in enumerate(self.firsts) if first in self.places]
        named = zip(inside, self.tensors(vector.copy(), inside), strict=True)
        module.load_state_dict({self.names[index]: to_torch(array, "cpu") for index, array in named}, strict=False)

    def round_off(self, vectors: Array) -> None:
        """Make the values those that are sent, so that client and server derive the same control."""
        for index, place in self.places.items():
            if (dtype := self.dtypes[index]) != self.dtype and is_floating(dtype):
                vectors[:, place] = vectors[:, place].astype(dtype)


def _needs_float64(tensor: Tensor) -> bool:
    if is_floating(tensor.dtype):
        return tensor.dtype == FLOAT64
    return bool(np.abs(read_whole(tensor).astype(FLOAT64)).max(initial=0) > 2**23)
