"""The sum of rows' gradients, each clipped on its own. This way suits any learner; subclasses are quicker."""

import logging

import numpy as np

from fedmeld.client.learner import Batch, Learner
from fedmeld.client.records import Group
from fedmeld.models.tensors import Array
from fedmeld.privacy.clipping import clip_factors
from fedmeld.steps.clients import Vectors

TINY = 1e-30
"""Added to a factor's squared norm, which may have underflowed while the other factor is huge."""
ONE_ROW = np.ones(1, np.int64)


class Clipper:
    """`w` and `out` are one client's vectors."""

    def __init__(self, learner: Learner) -> None:
        self.learner, self._warned = learner, False

    def factors(self, squares: Array, clip: float) -> Array:
        """What to scale each row's gradient by, from its squared norm. One that is not finite counts as zero."""
        if not (finite := np.isfinite(squares)).all():
            self._left_out("its gradient is not finite")
        return np.where(finite, clip_factors(np.sqrt(squares), clip), 0)

    def _left_out(self, reason: str) -> None:
        """Only the site's own log may know."""
        if not self._warned:
            self._warned = True
            logging.getLogger("fedmeld").warning("dp_sgd left out a row, and maybe more, because %s", reason)

    def rehearse(self, w: Vectors, like: Group) -> None:
        """Raise whatever the model would for any row. An error on a real row would tell something of that row."""
        try:
            self.attempt(w, like.filled(0))
        except Exception:  # such as for a length of zero
            self.attempt(w, like.filled(1))

    def attempt(self, w: Vectors, row: Group) -> None:
        self.gradient(w, row)

    def check(self, rows: Group) -> None:
        """Raise if these rows are not valid input, whatever the model's values."""

    def add(self, w: Vectors, rows: Group, clip: float, seed: int, out: Vectors) -> None:
        for row in range(rows.size):
            try:
                gradient = self.gradient(w, rows.take(slice(row, row + 1)))
            except Exception as error:
                self._left_out(f"the model raised {error!r}")
                continue
            square = np.square(self.learner.fetch(gradient), dtype=np.float64).sum(keepdims=True)
            if factor := float(self.factors(square, clip)[0]):
                out += factor * gradient

    def gradient(self, w: Vectors, row: Group) -> Vectors:
        gradient = self.learner.zeros_like(w[None])
        self.learner.gradient(w[None], Batch(row.inputs, row.targets, ONE_ROW, 0), gradient)
        return gradient[0]

    def finish(self, out: Vectors) -> None:
        """Of the noisy gradient: what is not trained gets none."""
        if self.learner.trainable is not None:
            out *= self.learner.trainable
