"""What a run has spent, and how two records of it combine."""

from collections.abc import Mapping
from typing import NamedTuple

from fedmeld.privacy.accounting import Ledger
from fedmeld.privacy.blt import BLT

_NO_NOISE = (0.0, 1.0)


class Series(NamedTuple):
    """How far a run with correlated noise has come. It holds none of the noise."""

    blt: BLT
    noise_multiplier: float
    releases: int
    turns: Mapping[str, tuple[int, int]]
    """By a hash of each client's name: the last release that it was in, and how many it has been in."""


class Spent(NamedTuple):
    ledger: Ledger
    series: Series | None = None

    def plus(self, noise_multiplier: float, rate: float) -> "Spent":
        kind = noise_multiplier, rate
        return self._replace(ledger={**self.ledger, kind: self.ledger.get(kind, 0) + 1})

    def voided(self) -> "Spent":
        """With a release that had no noise, so that ε is infinite."""
        return self.plus(*_NO_NOISE)


def most_spent(*records: Spent) -> Spent:
    """The latest of several copies of one record, whose counts only ever grow."""
    kinds = sorted({kind for record in records for kind in record.ledger})
    series = max(filter(None, (record.series for record in records)), key=lambda one: one.releases, default=None)
    return Spent({kind: max(record.ledger.get(kind, 0) for record in records) for kind in kinds}, series)
