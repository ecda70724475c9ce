"""Rows as they were read, before any are held out or dealt to clients."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedmeld.errors import DataError
from fedmeld.models.tensors import Array


@dataclass(frozen=True, eq=False)
class Source:
    features: Array
    labels: Array
    """Text or integers for classes. Floats are classes if they are a few whole numbers."""
    sites: Array | None = None
    """Each row's place in `site_names`, or -1 for a test row of no site."""
    site_names: Sequence[str] = ()
    tested: Array | None = None
    """Which rows are the data's own test rows."""
    test_share: float = 0.2
    raw: bool = False
    """Its columns need scaling, and NaN stands for a missing value."""
    image: tuple[int, ...] = ()
    """The shape of a row for a module that does not take it flat."""

    def with_test(self, test: "Source") -> "Source":
        if test.features.shape[1:] != self.features.shape[1:]:
            raise DataError(f"Test rows have shape {test.features.shape[1:]}, not {self.features.shape[1:]}.")
        sites = None
        if self.sites is not None:
            paired = test.sites is not None and list(test.site_names) == list(self.site_names)
            sites = np.concatenate([self.sites, test.sites if paired else np.full(len(test.labels), -1)])
        return replace(
            self,
            features=np.concatenate([self.features, test.features]),
            labels=np.concatenate([self.labels, test.labels]),
            sites=sites,
            tested=np.arange(len(self.labels) + len(test.labels)) >= len(self.labels),
        )


def of_sites(parts: dict[str, tuple[Array, Array]]) -> Source:
    features, labels = zip(*parts.values(), strict=True)
    for name, rows in zip(parts, features, strict=True):
        if rows.shape[1:] != features[0].shape[1:]:
            raise DataError(f"The rows of client {name!r} have shape {rows.shape[1:]}, not {features[0].shape[1:]}.")
    sites = np.repeat(np.arange(len(parts)), list(map(len, labels)))
    return Source(np.concatenate(features), np.concatenate(labels), sites, list(parts))
