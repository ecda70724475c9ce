"""Whatever the user gave as data, as a `Source`."""

import glob
import os
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from fedmeld.data.bundled import Dataset
from fedmeld.data.idx import idx_files, read_idx_folder
from fedmeld.data.settings import DataSettings
from fedmeld.data.source import Source, of_sites
from fedmeld.data.table_files import ENDINGS
from fedmeld.data.tables import read_tables
from fedmeld.errors import DataError
from fedmeld.models.tensors import Array, is_torch
from fedmeld.specs.base import simplified
from fedmeld.specs.text import one


def read_source(settings: DataSettings) -> Source:
    data, test = settings.data, settings.test
    if isinstance(data, Source):
        return data
    if _is_named(data):
        source = _named(one(data, Dataset), settings.clients)
    elif isinstance(data, str | os.PathLike) and idx_files(Path(data)):
        source = read_idx_folder(Path(data))
    elif _are_paths(data):
        if test is not None and not _are_paths(test):
            raise DataError("The test data of a table must be a table too.")
        return read_tables(_files(data), [] if test is None else _files(test), settings)
    else:
        source = _in_memory(data)
    if settings.label or settings.client or settings.ignore or settings.categories:
        raise DataError("label, client, ignore and categories name columns, so they go only with CSV or Parquet files.")
    if test is not None and (source.tested is not None or _are_paths(test)):
        raise DataError("test goes with tables, or with arrays and torch datasets, in the same form as the data.")
    return source if test is None else source.with_test(_in_memory(test))


def _is_named(data: Any) -> bool:
    if not isinstance(data, str):
        return isinstance(data, Dataset)
    name = data.partition("(")[0].strip()
    return (
        simplified(name) in Dataset.family.members
        or (re.fullmatch(r"[\w-]+", name) and not Path(data).exists()) is True
    )


@lru_cache(maxsize=2)
def _named(dataset: Dataset, clients: int | None) -> Source:
    return dataset.load(clients)


def _are_paths(data: Any) -> bool:
    items = data if isinstance(data, list | tuple) and data else [data]
    return all(isinstance(item, str | os.PathLike) for item in items)


def _files(data: Any) -> list[Path]:
    files = []
    for item in data if isinstance(data, list | tuple) else [data]:
        path = Path(item).expanduser()
        if path.is_dir():
            found = [file for file in path.glob("[!.]*") if file.name.lower().endswith(ENDINGS)]
            found = [file for file in found if file.suffix != ".txt"] or found  # a README is no site
        else:
            found = [path] if path.exists() else list(map(Path, glob.glob(str(path))))  # noqa: PTH207
        if not found:
            raise DataError(f"There is no CSV, Parquet or IDX data at {str(item)!r}.")
        files += sorted(found)
    return files


def _in_memory(data: Any) -> Source:
    if isinstance(data, Mapping):
        clients = data
    elif isinstance(data, list | tuple) and all(map(_is_one_set, data)) and not _is_pair(data):
        clients = dict(enumerate(data))
    else:
        return Source(*_rows(data, "The data"))
    if not clients:
        raise DataError("The data has no client.")
    return of_sites({str(name): _rows(rows, f"The data of client {name!r}") for name, rows in clients.items()})


def _is_dataset(value: Any) -> bool:
    return any(kind.__name__ == "Dataset" and kind.__module__.startswith("torch") for kind in type(value).__mro__)


def _is_one_set(value: Any) -> bool:
    return _is_dataset(value) or _is_pair(value)


def _is_pair(value: Any) -> bool:
    """Features and labels: the labels are no set of rows themselves, unlike a second client's pair."""
    if not isinstance(value, list | tuple) or len(value) != 2 or _is_dataset(value[1]):
        return False
    return not isinstance(value[1], Sequence) or not value[1] or np.ndim(value[1][0]) == 0


def _array(values: Any) -> Array:
    if is_torch(values):
        values = (values.float() if values.is_floating_point() else values).detach().cpu()
    return np.asarray(values.toarray() if hasattr(values, "toarray") else values)


def _rows(data: Any, subject: str) -> tuple[Array, Array]:
    try:
        if _is_dataset(data):
            items = [data[row] for row in range(len(data))] if hasattr(data, "__len__") else list(data)
            features, labels = (np.stack(list(map(_array, part))) for part in zip(*items, strict=True))
        elif _is_pair(data):
            features, labels = map(_array, data)
        else:
            raise TypeError(f"it is a {type(data).__name__}")
        features = features if features.dtype.kind in "iu" else features.astype(np.float32, copy=False)
    except (TypeError, ValueError) as error:
        raise DataError(
            f"{subject} must be (features, labels) of numbers, or a torch dataset of them: {error}."
        ) from None
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    if labels.ndim != 1 or features.shape[:1] != labels.shape or not features.size:
        raise DataError(f"{subject} needs one label for each row, and has shapes {features.shape} and {labels.shape}.")
    if not np.isfinite(features).all() or (labels.dtype.kind == "f" and not np.isfinite(labels).all()):
        raise DataError(f"{subject} holds NaN or infinity. Fill it in, or give the data as a table.")
    return features.reshape(len(features), -1) if features.ndim == 1 else features, labels
