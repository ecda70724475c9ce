"""Batches for a block of simulated clients."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from fedmeld.client.learner import Batch, Feed
from fedmeld.client.plan import Plan
from fedmeld.client.records import Group, Records
from fedmeld.models.tensors import Array


class Shard(Records):
    """One client's rows, for `dp_sgd`."""

    def __init__(self, features: Array, labels: Array, rows: Array, batch_size: int) -> None:
        self.features, self.labels, self.rows, self.size, self.batch_size = (
            features,
            labels,
            rows,
            len(rows),
            batch_size,
        )

    def take(self, rows: Array) -> list[Group]:
        own = self.rows[rows]
        return [Group(self.features.take(own, axis=0), self.labels[own], len(own))] if len(own) else []


class Rows(Feed):
    """Each client shuffles with a generator of its own, so its batches do not depend on its block."""

    def __init__(
        self,
        features: Array,
        labels: Array,
        shards: Sequence[Array],
        seeds: Sequence[Sequence[int]],
        batch_size: int,
        efforts: Sequence[float],
    ) -> None:
        """`efforts` are the shares of its steps that each client takes."""
        self.features, self.labels, self.shards, self.efforts = features, labels, shards, efforts
        self.rngs = [np.random.default_rng(seed) for seed in seeds]
        self.widths = np.minimum(list(map(len, shards)), batch_size)

    def batches(self, plan: Plan) -> tuple[Array, Iterator[Batch]]:
        schedules = [self.schedule(client, plan) for client in range(len(self.shards))]
        order = np.argsort([-len(rows) for rows in schedules], kind="stable")
        rows = np.full((len(schedules[order[0]]), len(order), self.widths.max()), -1)
        for place, client in enumerate(order.tolist()):
            rows[: len(schedules[client]), place, : self.widths[client]] = schedules[client]
        counts, seed = (rows >= 0).sum(axis=2), self.seed()
        actives = np.count_nonzero(counts, axis=1).tolist()
        return order, (self._batch(rows[k, :n], counts[k, :n], seed + k) for k, n in enumerate(actives))

    def schedule(self, client: int, plan: Plan) -> Array:
        """The rows of each batch. An epoch's last is filled up with -1; `local_steps` takes only full ones."""
        shard, rng, width = self.shards[client], self.rngs[client], int(self.widths[client])
        if plan.local_steps:
            each = min(len(shard) // width, plan.local_steps)
            passes = [rng.choice(shard, each * width, replace=False) for _ in range(-(-plan.local_steps // each))]
        else:
            padding = np.full(-len(shard) % width, -1)
            passes = [part for _ in range(plan.epochs) for part in (rng.permutation(shard), padding)]
        rows = np.concatenate(passes).reshape(-1, width)[: plan.local_steps]
        return rows[: math.ceil(self.efforts[client] * len(rows))]

    def another(self, clients: Array) -> Batch:
        rows = np.full((len(clients), self.widths.max()), -1)
        for place, client in enumerate(clients.tolist()):
            width = self.widths[client]
            rows[place, :width] = self.rngs[client].choice(self.shards[client], width, replace=False)
        return self._batch(rows, self.widths[clients], self.seed())

    def seed(self) -> int:
        return int(self.rngs[0].spawn(1)[0].integers(2**62))

    def _batch(self, rows: Array, counts: Array, seed: int) -> Batch:
        return Batch(self.features.take(rows, axis=0), self.labels[rows], counts, seed)
