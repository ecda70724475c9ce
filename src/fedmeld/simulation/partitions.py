"""Ways to deal the training rows to clients."""

from abc import abstractmethod

import numpy as np

from fedmeld.errors import DataError
from fedmeld.models.tensors import Array
from fedmeld.specs.base import Count, Family, Positive, Spec


class Partition(Spec):
    family = Family("partition", "dirichlet(alpha=0.3)")
    error = DataError

    @abstractmethod
    def owners(self, labels: Array, clients: int, rng: np.random.Generator) -> Array:
        """The client of each row. `labels` are classes from 0, or tenths of the range of a number."""


def _dealt(count: int, shares: Array, rng: np.random.Generator) -> Array:
    """An owner for each of that many rows, in those proportions."""
    edges = np.cumsum(shares) / shares.sum()
    return rng.permutation(edges.searchsorted((np.arange(count) + 0.5) / count))


class IID(Partition):
    """Equal, random shares."""

    def owners(self, labels: Array, clients: int, rng: np.random.Generator) -> Array:
        return _dealt(len(labels), np.ones(clients), rng)


class Dirichlet(Partition):
    """Each label is split in proportions drawn from Dirichlet(α): the smaller α, the stronger the skew.

    With `balanced`, a client that has its even share of rows gets no further labels, as in NIID-Bench.
    """

    alpha: Positive = 0.5
    balanced: bool = False

    def owners(self, labels: Array, clients: int, rng: np.random.Generator) -> Array:
        owners, sizes = np.empty(len(labels), np.int64), np.zeros(clients)
        for label in np.unique(labels):
            shares, rows = rng.dirichlet(np.full(clients, self.alpha)) + 1e-300, np.flatnonzero(labels == label)
            owners[rows] = _dealt(len(rows), shares * (sizes < len(labels) / clients) if self.balanced else shares, rng)
            sizes += np.bincount(owners[rows], minlength=clients)
        return owners


class Labels(Partition):
    """Each client holds k labels, and each label is split evenly among those that hold it."""

    k: Count = 2

    def owners(self, labels: Array, clients: int, rng: np.random.Generator) -> Array:
        kinds = np.unique(labels)
        if not self.k <= len(kinds) <= self.k * clients:
            raise DataError(f"{self} cannot deal {len(kinds)} labels to {clients} clients.")
        held, holders = np.zeros((clients, len(kinds)), bool), np.zeros(len(kinds))
        for client in range(clients):  # each takes the labels that the fewest hold, so that all are used alike
            held[client, np.argsort(holders + rng.random(len(kinds)))[: self.k]] = True
            holders += held[client]
        owners = np.empty(len(labels), np.int64)
        for place, label in enumerate(kinds):
            owners[labels == label] = _dealt(int((labels == label).sum()), held[:, place], rng)
        return owners


class Quantity(Partition):
    """The same mix of labels everywhere, in amounts drawn from Dirichlet(α)."""

    alpha: Positive = 1.0

    def owners(self, labels: Array, clients: int, rng: np.random.Generator) -> Array:
        return _dealt(len(labels), rng.dirichlet(np.full(clients, self.alpha)), rng)


class Sites(Partition):
    """The data's own sites: its files, its client column, or its arrays for each client."""

    def owners(self, labels: Array, clients: int, rng: np.random.Generator) -> Array:
        raise DataError("The data has no sites of its own. Name a client column, or give one file for each site.")
