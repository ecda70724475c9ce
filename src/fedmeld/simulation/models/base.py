"""What a simulation needs of a model."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from fedmeld.client.clipper import Clipper
from fedmeld.client.learner import Batch, Learner
from fedmeld.client.packing import Packing
from fedmeld.errors import InvalidValueError
from fedmeld.kernels import threads
from fedmeld.models.containers import Flat, Model, flatten
from fedmeld.models.layout import Layout
from fedmeld.models.tensors import Array
from fedmeld.round.instructions import Instructions
from fedmeld.steps.clients import Vectors
from fedmeld.strategy import Strategy

type LayoutOf = Callable[[Flat], Layout]
"""What the server makes of a model."""


class SimulatedModel(Learner):
    """As it stands, plain arrays that only the user's own `train` and `evaluate` understand."""

    loss: Callable[..., Any] | None = None
    block_size = 1
    """How many clients may train side by side."""
    least_block = 1
    """How many are worth more together than on separate threads."""
    threaded = False
    """Whether several blocks may train at once."""

    def __init__(self, initial: Model, layout_of: LayoutOf, features: Array) -> None:
        self.initial, self.features, flat = initial, features, flatten(initial)
        self.layout = layout_of(flat)
        self.packing = Packing(flat, Instructions.of(Strategy(), self.layout, 0, {}))

    def vector(self, model: Model) -> Array:
        return self.packing.pack(flatten(model).tensors)

    def given(self, w: Array) -> Model:
        """A model for the user's functions, which may change it."""
        return self.packing.rebuilt(w)

    def given_data(self, features: Array, labels: Array) -> tuple[Any, Any]:
        return features, labels

    def seeded(self, seed: int) -> AbstractContextManager[None]:
        """Makes the user's `train` repeatable, as far as the model's library has a global generator."""
        return nullcontext()

    def learner(self) -> Learner:
        """One for the calling thread."""
        return self

    def clipper(self) -> Clipper:
        """For `dp_sgd`, on the calling thread."""
        return Clipper(self.learner())

    def each[Job, Result](
        self, work: Callable[[Job], Result], jobs: Sequence[Job], collect: Callable[[Result], object]
    ) -> None:
        """Do jobs that use the model, on threads if it can be."""
        if self.threaded:
            threads.run(work, jobs, collect)
        else:
            for job in jobs:
                collect(work(job))

    def gradient(self, w: Vectors, batch: Batch, out: Vectors) -> Array | None:
        raise InvalidValueError("A model of plain arrays needs train=function(model, features, labels).")

    def outputs(self, w: Array, inputs: Array) -> Array:
        """A logit for each row and class, or one number for each row."""
        raise InvalidValueError("A model of plain arrays needs evaluate=function(model, features, labels).")

    def own_loss(self, w: Array, inputs: Array, labels: Array) -> float:
        """By `loss`, if the user gave one."""
        raise NotImplementedError
