"""A client's whole model as one vector."""

import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from fedmeld.models.containers import Flat
from fedmeld.models.tensors import FLOAT32, FLOAT64, Array, Tensor, is_floating, read_whole
from fedmeld.steps.clients import Vectors


class Packing:
    """First the tensors that the strategy merges, in the server's order; then local ones; then the rest.

    Statistics and counters are in the vector too. Their gradient is zero, and a forward pass updates them.
    """

    def __init__(self, model: Flat, trained: Sequence[int], local: Sequence[int]) -> None:
        self.names = model.names
        self.shapes, self.dtypes = [t.shape for t in model.tensors], [t.dtype for t in model.tensors]
        order = [*trained, *local, *sorted(set(range(len(self.names))).difference(trained, local))]
        starts = list(accumulate((math.prod(self.shapes[index]) for index in order), initial=0))
        places = {index: slice(starts[k], starts[k + 1]) for k, index in enumerate(order)}
        self.places = [places[index] for index in range(len(order))]
        self.size, self.sent = starts[-1], sorted(set(order).difference(local))
        self.shared = slice(0, starts[len(trained)])
        self.local = slice(self.shared.stop, starts[len(trained) + len(local)])
        self.dtype = FLOAT64 if any(map(_needs_float64, model.tensors)) else FLOAT32

    def pack(self, tensors: Sequence[Tensor]) -> Array:
        vector = np.empty(self.size, self.dtype)
        for view, tensor in zip(self.split(vector), tensors, strict=True):
            view[...] = read_whole(tensor)
        return vector

    def split(self, vectors: Vectors) -> list[Vectors]:
        """Views of each tensor, in the model's order, after any leading axis of clients."""
        lead = tuple(vectors.shape[:-1])
        return [vectors[..., at].reshape(lead + shape) for at, shape in zip(self.places, self.shapes, strict=True)]

    def tensors(self, vector: Array) -> list[Array]:
        """The tensors in their own dtypes. They may be views."""
        return [view.astype(dtype, copy=False) for view, dtype in zip(self.split(vector), self.dtypes, strict=True)]

    def round_off(self, vectors: Array) -> None:
        """Make the values those that are sent, so that client and server derive the same control."""
        for place, dtype in zip(self.places, self.dtypes, strict=True):
            if dtype != self.dtype and is_floating(dtype):
                vectors[:, place] = vectors[:, place].astype(dtype)


def _needs_float64(tensor: Tensor) -> bool:
    if is_floating(tensor.dtype):
        return tensor.dtype == FLOAT64
    return bool(np.abs(read_whole(tensor).astype(FLOAT64)).max(initial=0) > 2**23)
