"""The user's tables as rows of numbers: one file, or one for each site."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedmeld.data.cells import Where, distinct, meaning, same_codes
from fedmeld.data.settings import DataSettings
from fedmeld.data.source import Source
from fedmeld.data.table_files import Table, key_of, read_table
from fedmeld.errors import DataError, listing, suggestion, warn
from fedmeld.models.tensors import Array

MOST_CATEGORIES = 100
"""A column's commonest categories get a feature each, and the rest share one."""


def read_tables(files: Sequence[Path], tests: Sequence[Path], settings: DataSettings) -> Source:
    label, client, categories = settings.label, settings.client, set(map(key_of, settings.categories))
    site_key = None if client is None else key_of(client)
    tables = [read_table(path, {site_key or "", *categories}) for path in (*files, *tests)]
    first = tables[0]
    if label is None:
        raise DataError(f"Say which column of {first.path} is the label: {listing(first.names.values(), 30)}.")
    label_key, *others = (
        _column(first, name) for name in (label, *settings.ignore, *([] if client is None else [client]))
    )
    for name in settings.categories:
        _column(first, name)
    keys = sorted(set(first.columns).difference([label_key], others))
    for table in tables:
        for key in (label_key, *keys):
            _column(table, first.names[key])
        if extra := [name for key, name in table.names.items() if key not in first.columns]:
            raise DataError(f"{table.path} has the column {listing(extra)}, which {first.path} lacks.")

    sizes = [len(table.columns[label_key]) for table in tables]
    bounds = np.cumsum([0, *sizes])

    def place_in(key: str) -> Where:
        def where(row: int) -> str:
            file = int(bounds.searchsorted(row, "right")) - 1
            return f"{tables[file].path}, column {first.names[key]!r}, data row {row - bounds[file] + 1},"

        return where

    def column(key: str) -> Array:
        return meaning([table.columns[key] for table in tables], place_in(key), key in categories)

    labels, tested = column(label_key), np.arange(bounds[-1]) >= bounds[len(files)]
    labelled = labels != "" if labels.dtype == object else ~np.isnan(labels)
    if not labelled.all():
        where = place_in(label_key)(int(labelled.argmin()))
        warn(f"Left out {np.count_nonzero(~labelled)} rows without a label; {where} is the first.")
    features = [part for key in keys for part in _features(column(key)[labelled], first.names[key])]
    if not features or not labelled.any():
        raise DataError(f"{first.path} has no labelled rows with a usable column beside {label!r}.")
    if site_key is None:
        owners = np.repeat(np.array(_site_names(files, tests), object), sizes) if len(files) > 1 else None
    else:
        blank = [np.full(size, "", object) for size in sizes]
        owners = np.concatenate(
            same_codes([t.columns.get(site_key, none) for t, none in zip(tables, blank, strict=True)])
        )
        if (siteless := (owners == "") & labelled & ~tested).any():
            raise DataError(f"{place_in(site_key)(int(siteless.argmax()))} names no site.")
    sites, names = (None, []) if owners is None else _sites(owners[labelled], tested[labelled])
    matrix = np.stack(features, axis=1, dtype=np.float64)
    return Source(matrix, labels[labelled], sites, names, tested[labelled] if tests else None, raw=True)


def _column(table: Table, name: str) -> str:
    if key_of(name) not in table.columns:
        raise DataError(
            f"{table.path} has no column {name!r}.{suggestion(name, table.names.values())} "
            f"Its header row has {listing((name[:60] for name in table.names.values()), 12)}."
        )
    return key_of(name)


def _features(values: Array, name: str) -> list[Array]:
    if values.dtype != object:
        missing = np.isnan(values)
        return [] if missing.all() else [values, missing] if missing.any() else [values]
    texts, codes = distinct(values)
    if len(texts) > max(len(values) / 2, 20):
        warn(f"Left out the column {name!r}: most of its texts differ, as names, dates and identifiers do.")
        return []
    counts = np.bincount(codes)
    common = sorted(range(len(texts)), key=lambda code: (-counts[code], texts[code]))[:MOST_CATEGORIES]
    return [codes == code for code in common]


def _site_names(files: Sequence[Path], tests: Sequence[Path]) -> list[str]:
    """Each file's name, or its folder's if the names are alike. Test files pair by name, or else in order."""

    def names(paths: Sequence[Path]) -> list[str]:
        stems = [re.sub(r"([-_. ](train|test))?\.\w+(\.gz)?$", "", path.name) for path in paths]
        for choice in (stems, [path.absolute().parent.name for path in paths], list(map(str, paths))):
            if len(set(choice)) == len(paths):
                return choice
        raise DataError(f"A file is given twice among {listing(map(str, paths))}.")

    sites, tested = names(files), names(tests)
    if set(tested) <= set(sites):
        return sites + tested
    return sites + (sites if len(tests) == len(files) else [""] * len(tests))


def _sites(owners: Array, tested: Array) -> tuple[Array, list[str]]:
    texts, codes = distinct(owners)
    spelling: dict[str, str] = {}
    for code in np.unique(codes[~tested]).tolist():
        spelling.setdefault(key_of(texts[code]), texts[code])
    places = {key: place for place, key in enumerate(sorted(spelling))}
    return np.array([places.get(key_of(text), -1) for text in texts])[codes], [spelling[key] for key in places]
