"""DP-SGD for a block of clients: the draw of rows, the noise and the charge, in one place."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fedmeld.client import ledger
from fedmeld.client.clipper import Clipper
from fedmeld.client.learner import Batch, Feed, Learner
from fedmeld.client.plan import Plan
from fedmeld.client.records import Records
from fedmeld.errors import StrategyError
from fedmeld.models.tensors import Array
from fedmeld.steps.base import State
from fedmeld.steps.clients import Vectors
from fedmeld.steps.dp_sgd import DPSGD


@dataclass
class Holder:
    """A client with its records."""

    records: Records
    rng: np.random.Generator
    """For the rows and the noise. The guarantee holds only if nobody can predict it."""
    state: State
    """Its ledger is charged before each step."""
    effort: float = 1.0
    """The share of its steps that it takes."""
    noise: float = math.nan

    @property
    def batch_size(self) -> int:
        return min(self.records.batch_size, self.records.size)

    @property
    def rate(self) -> float:
        return self.batch_size / self.records.size


class Private(Learner, Feed):
    """Stands for both the learner and the data, so that the local loop sees nothing but noisy gradients."""

    def __init__(self, clipper: Clipper, demands: Sequence[DPSGD], holders: Sequence[Holder]) -> None:
        """The first of the `demands` sets the clip. The most noise and every budget hold."""
        self.clipper, self.demands, self.holders, self.clip = clipper, demands, holders, demands[0].clip
        self.learner, self.packing, self.trainable = clipper.learner, clipper.learner.packing, clipper.learner.trainable
        self._rehearsed = False

    def batches(self, plan: Plan) -> tuple[Array, Iterator[Batch]]:
        """A batch holds only its clients. Their rows are drawn when the gradient is taken, and never used again."""
        steps = np.array([self._plan(holder, plan) for holder in self.holders])
        order = np.argsort(-steps, kind="stable")
        holders = [self.holders[client] for client in order]
        actives = (np.count_nonzero(steps > step) for step in range(steps.max()))
        return order, (Batch(holders[:active], None, np.ones(active), 0) for active in actives)

    def _plan(self, holder: Holder, plan: Plan) -> int:
        """Set its noise, and give its number of steps."""
        steps = plan.local_steps or -(-plan.epochs * holder.records.size // holder.batch_size)
        holder.noise = max(demand.multiplier(holder.rate, steps) for demand in self.demands)
        taken = math.ceil(holder.effort * steps)
        after = ledger.charged(ledger.read(holder.state), holder.noise, holder.rate, taken)
        for demand in self.demands:
            demand.check_budget(after, holder.rate, steps)
        return taken

    def another(self, clients: Array) -> Batch:
        raise StrategyError("Under dp_sgd, an algorithm cannot take gradients of its own.")

    def gradient(self, w: Vectors, batch: Batch, out: Vectors) -> None:
        """The loss is not given, since it has no noise."""
        if not self._rehearsed:
            self._rehearse(w[0], batch.inputs[0].records)
        for row, holder in enumerate(batch.inputs):
            self._noisy_gradient(holder, w[row], out[row])

    def _rehearse(self, w: Vectors, records: Records) -> None:
        self.clipper.rehearse(w, records.take(np.zeros(1, np.int64))[0])
        for group in records.at_hand:
            self.clipper.check(group)
        self._rehearsed = True

    def _noisy_gradient(self, holder: Holder, w: Vectors, out: Vectors) -> None:
        records, rng = holder.records, holder.rng
        ledger.write(holder.state, ledger.charged(ledger.read(holder.state), holder.noise, holder.rate, 1))
        # A binomial number of rows, all alike, is the same as a coin for each, and costs only the batch.
        rows = rng.choice(records.size, rng.binomial(records.size, holder.rate), replace=False)
        out[...] = 0
        for group in records.take(rows):
            if not records.at_hand:
                self.clipper.check(group)
            self.clipper.add(w, group, self.clip, int(rng.integers(2**62)), out)
        noisy = self.normal(rng)
        noisy *= holder.noise * self.clip
        noisy += self.fetch(out)
        out[...] = self.place(noisy.astype(self.packing.dtype, copy=False))
        out *= 1 / holder.batch_size
        self.clipper.finish(out)

    def descend(self, w: Vectors, direction: Vectors, rate: float) -> None:
        self.learner.descend(w, direction, rate)

    def normal(self, rng: np.random.Generator) -> Array:
        """In float64, so that rounding the sum to a float32 model's precision hides the noise's last bits."""
        return rng.standard_normal(self.packing.size)

    def bare(self) -> Learner:
        return self.learner

    def place(self, array: Array) -> Vectors:
        return self.learner.place(array)

    def fetch(self, vectors: Vectors) -> Array:
        return self.learner.fetch(vectors)

    def zeros_like(self, vectors: Vectors) -> Vectors:
        return self.learner.zeros_like(vectors)
