"""What the local loop needs: batches, and gradients on them for a block of clients at once."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from fedmeld.client.packing import Packing
from fedmeld.client.plan import Plan
from fedmeld.errors import ModelError
from fedmeld.models.containers import Model, flatten, form_of, rebuild
from fedmeld.models.statistics import statistics_of
from fedmeld.models.tensors import Array, is_floating, read_whole, same_values
from fedmeld.steps.clients import Vectors


class Batch(NamedTuple):
    """One batch for each of a block's first clients."""

    inputs: Any
    """An array with an axis of clients and one of rows, or a list with each client's batch as it came."""
    targets: Any
    counts: Array
    """Each client's rows. Any beyond are padding."""
    seed: int
    """For dropout, so that two gradients on one batch see the same masks."""


class Feed(ABC):
    """A block's data."""

    @abstractmethod
    def batches(self, plan: Plan) -> tuple[Array, Iterator[Batch]]:
        """The clients, most steps first, and batches in that order for those that have not finished."""

    @abstractmethod
    def another(self, clients: Array) -> Batch:
        """A batch for these clients that is independent of the others."""


class Learner(ABC):
    """A model and its loss. Its vectors are NumPy's unless `place` makes them another kind."""

    packing: Packing
    trainable: Vectors | None = None
    """One for each value that has a gradient and zero for the others, unless all have."""

    @abstractmethod
    def gradient(self, w: Vectors, batch: Batch, out: Vectors) -> Array | None:
        """Write each client's gradient into `out`, and give the mean losses if they are known."""

    def step(self, w: Vectors, batch: Batch, rate: float) -> Array | None:
        """`gradient` and `descend`. A learner that can do both at once, to the same bits, need not store the first."""
        direction = self.zeros_like(w)
        losses = self.gradient(w, batch, direction)
        self.descend(w, direction, rate)
        return losses

    def bare(self) -> "Learner":
        """The learner that holds the model, if this one only wraps it."""
        return self

    def place(self, array: Array) -> Vectors:
        return array

    def fetch(self, vectors: Vectors) -> Array:
        return np.asarray(vectors)

    def zeros_like(self, vectors: Vectors) -> Vectors:
        return np.zeros_like(vectors)

    def descend(self, w: Vectors, direction: Vectors, rate: float) -> None:
        """w ← w − rate · direction. May use up the direction."""
        direction *= rate
        w -= direction


class FunctionLearner(Learner):
    """The user's `gradient(model, batch)`, which gives arrays in a container like the model's."""

    def __init__(self, function: Callable[[Model, Any], Model], packing: Packing) -> None:
        self.function, self.form, self.packing = function, form_of(packing.model.container), packing
        self.trainable, statistics = np.zeros(packing.size, packing.dtype), statistics_of(packing.model).names
        for index, place in packing.places.items():
            is_statistic = packing.names[index] in statistics and place.start >= packing.shared.stop
            self.trainable[place] = is_floating(packing.dtypes[index]) and not is_statistic

    def gradient(self, w: Array, batch: Batch, out: Array) -> None:
        packing = self.packing
        result = self.function(rebuild(self.form, packing.tensors(w[0].copy())), batch.inputs)
        try:
            tensors = packing.arrange(flatten(result))
        except ModelError as error:
            raise ModelError(f"gradient must return arrays like the model's: {error}.") from None
        out[0] = packing.pack(tensors)
        for index, first in packing.ties.items():  # each name has the whole gradient, or else its own use's
            if first in packing.places and not same_values(tensors[index], tensors[first]):
                out[0, packing.places[first]] += read_whole(tensors[index]).ravel()
        out *= self.trainable
