"""Data ready for a run: labels coded, rows held out, columns scaled, and each client's share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fedmeld.data.reading import read_source
from fedmeld.data.source import Source
from fedmeld.errors import DataError, listing, warn
from fedmeld.models.containers import positions
from fedmeld.models.tensors import Array
from fedmeld.simulation.partitions import IID, Partition, Sites
from fedmeld.simulation.setup import Setup
from fedmeld.specs.text import one

DEFAULT_CLIENTS = 20
MOST_CLASSES = 30_000
_FEW_NUMBERS = 20
_LEAST_ROWS = 2


class Shards(NamedTuple):
    """Rows, sorted by the client that holds them."""

    rows: Array
    bounds: Array

    @classmethod
    def by(cls, rows: Array, owners: Array, clients: int) -> "Shards":
        return cls(rows[owners.argsort(kind="stable")], np.cumsum(np.bincount(owners + 1, minlength=clients + 1)))

    def place(self, client: int) -> slice:
        return slice(self.bounds[client], self.bounds[client + 1])

    def of(self, client: int) -> Array:
        return self.rows[self.place(client)]


@dataclass(frozen=True, eq=False)
class Federation:
    features: Array
    labels: Array
    """Classes from 0, or numbers less `centre` and over `spread`."""
    classes: Sequence[str]
    """Empty for regression."""
    centre: float
    spread: float
    image: tuple[int, ...]
    names: Sequence[str]
    train: Shards
    test: Shards
    validation: Shards
    server: Array

    def label_mix(self, most: int = 100) -> dict[str, list[int]]:
        """How many training rows of each class, or tenth of the range, the first clients hold."""
        strata = _strata(self.labels, self.classes)
        return {
            name: np.bincount(strata[self.train.of(client)], minlength=len(self.classes) or 10).tolist()
            for client, name in enumerate(self.names[:most])
        }


def federate(setup: Setup, server_holds_rows: bool) -> Federation:
    source = read_source(setup)
    labels, classes = _coded(source.labels, setup.task)
    strata = _strata(labels, classes)
    train, test, validation, server = _held_out(source, strata, setup, server_holds_rows)
    owners, names = _owners(source, strata[train], train, setup)

    def shards(rows: Array) -> Shards:
        held = _alike(strata[rows], strata[train], owners)
        if source.sites is not None and names is source.site_names:
            held = np.where(source.sites[rows] < 0, held, source.sites[rows])
        return Shards.by(rows, held, len(names))

    centre, spread = (0.0, 1.0) if classes else (float(labels[train].mean()), float(labels[train].std()) or 1.0)
    return Federation(
        _scaled(source.features, train) if source.raw else source.features,
        labels if classes else ((labels - centre) / spread).astype(np.float32),
        classes, centre, spread, source.image, names,
        Shards.by(train, owners, len(names)), shards(test), shards(validation), server,
    )  # fmt: skip


def _coded(labels: Array, task: str | None) -> tuple[Array, list[str]]:
    numeric = labels.dtype.kind in "fiu"
    kinds, codes = np.unique(labels if numeric else labels.astype(str), return_inverse=True)
    repeated = len(kinds) <= max(len(labels) / 2, _FEW_NUMBERS)
    if numeric and task is None and len(kinds) > 2:
        task = _task_of(kinds, repeated)
    if task == "regression":
        if not numeric:
            raise DataError(f"Regression needs numbers as labels, not {listing(kinds.tolist())}.")
        return labels.astype(np.float64), []
    if len(kinds) < 2 or len(kinds) > MOST_CLASSES or not repeated:
        raise DataError(f"The label has {len(kinds):,} values in {len(labels):,} rows: {listing(kinds.tolist())}.")
    lone = kinds[np.bincount(codes) == 1]
    if not numeric and 0 < len(lone) < len(labels) / 30:
        warn(f"Only one row has the label {listing(lone.tolist())}. If that is a typo, it adds a class.")
    if labels.dtype.kind in "iu" and kinds[0] == 0 and kinds[-1] < MOST_CLASSES:  # a module's outputs stay in line
        return labels.astype(np.int64), list(positions(int(kinds[-1]) + 1))
    return codes, [f"{kind:g}" if numeric else kind for kind in kinds.tolist()]


def _task_of(kinds: Array, repeated: bool) -> str:
    """For labels that are numbers, with these distinct values."""
    whole = bool((kinds == kinds.round()).all())
    if whole and len(kinds) <= _FEW_NUMBERS:
        return "classification"
    if not (whole and repeated and kinds[0] in (0, 1) and kinds[-1] - kinds[0] == len(kinds) - 1):
        return "regression"
    if kinds.dtype.kind == "f" or kinds[0]:
        raise DataError(
            f"The labels {kinds[0]:g} to {kinds[-1]:g} could be classes or amounts. "
            "Set task to classification or regression."
        )
    return "classification"


def _strata(labels: Array, classes: Sequence[str]) -> Array:
    return labels if classes else np.quantile(labels, np.arange(1, 10) / 10).searchsorted(labels)


def _held_out(source: Source, strata: Array, setup: Setup, server_holds_rows: bool) -> tuple[Array, ...]:
    """Training, test, validation and server rows. They are the same for every seed, so none leaks across runs."""
    rng = np.random.default_rng(0)
    sites = np.zeros(len(strata), np.int64) if source.sites is None else source.sites

    def split(rows: Array, count: float) -> tuple[Array, Array]:
        if not count:
            return rows, rows[:0]
        rows = rng.permutation(rows)
        rows = rows[np.lexsort((strata[rows], sites[rows]))]
        spare = np.flatnonzero(sites[rows][1:] == sites[rows][:-1]) + 1  # every site keeps a row
        count = min(max(round(count), 1), len(spare))
        taken = spare[((np.arange(count) + 0.5) * len(spare) / max(count, 1)).astype(np.int64)]
        return np.sort(np.delete(rows, taken)), np.sort(rows[taken])

    if source.tested is None:
        train, test = split(np.arange(len(strata)), (setup.test_share or source.test_share) * len(strata))
    else:
        train, test = np.flatnonzero(~source.tested), np.flatnonzero(source.tested)
    if not len(test) or not len(train):
        raise DataError(f"{len(strata)} rows are too few to train on some and test on others.")
    train, validation = split(train, setup.validation_share * len(train))
    usual = min(len(train) / 10, 500) if server_holds_rows else 0
    train, server = split(train, usual if setup.server_rows is None else setup.server_rows)
    if server_holds_rows and not len(server):
        raise DataError("The strategy needs the server to hold some rows, so server_rows must be above zero.")
    return train, test, validation, server


def _owners(source: Source, strata: Array, train: Array, setup: Setup) -> tuple[Array, Sequence[str]]:
    partition = one(setup.partition or (IID() if source.sites is None else Sites()), Partition)
    if isinstance(partition, Sites) and source.sites is not None:
        if setup.clients not in (None, len(source.site_names)):
            raise DataError(
                f"The data has {len(source.site_names)} sites, not {setup.clients}. "
                "Give a partition to deal its rows anew."
            )
        return source.sites[train], source.site_names
    clients = setup.clients or len(source.site_names) or DEFAULT_CLIENTS
    if clients > len(train):
        raise DataError(f"{len(train):,} training rows are too few for {clients:,} clients.")
    owners = partition.owners(strata, clients, np.random.default_rng([setup.seed, 0]))
    return _topped_up(owners, clients), positions(clients)


def _topped_up(owners: Array, clients: int) -> Array:
    """Strong skew leaves some clients without rows. They get a few from the largest."""
    sizes = np.bincount(owners, minlength=clients)
    needy = np.repeat(np.arange(clients), (min(_LEAST_ROWS, len(owners) // clients) - sizes).clip(0))
    order = owners.argsort(kind="stable")
    rank = np.arange(len(owners)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    owners[order[np.argsort(-rank, kind="stable")[: len(needy)]]] = needy
    return owners


def _alike(strata: Array, train_strata: Array, train_owners: Array) -> Array:
    """Owners for held-out rows, such that each client gets the mix of labels that it trains on."""
    owners = np.empty(len(strata), np.int64)
    for stratum in np.unique(strata):
        rows = np.flatnonzero(strata == stratum)
        holders = np.sort(train_owners[train_strata == stratum] if stratum in train_strata else train_owners)
        places = (np.arange(len(rows)) + 0.5) * len(holders) / len(rows)
        owners[rows] = np.random.default_rng(0).permutation(holders[places.astype(np.int64)])
    return owners


def _scaled(features: Array, train: Array) -> Array:
    """Each column less its training mean, which a missing value takes. Unless it is yes or no, over its deviation."""
    known = np.ma.masked_invalid(features[train].astype(np.float64), copy=False)
    deviation, binary = known.std(axis=0).filled(0), ((known == 0) | (known == 1)).all(axis=0).filled(True)
    varies = (known.max(axis=0) > known.min(axis=0)).filled(False)
    scale = np.divide(1, np.where(binary, 1, deviation), out=np.zeros(len(deviation)), where=varies)
    scaled: Array = np.nan_to_num((features - known.mean(axis=0).filled(0)) * scale).astype(np.float32)
    return scaled
