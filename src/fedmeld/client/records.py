"""A site's rows by number, so that private training can draw its own batches from a loader or a list."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from fedmeld.client.loader import Loader
from fedmeld.errors import InvalidValueError
from fedmeld.models.tensors import Array, is_torch


def each_array(function: Callable[..., Any], *nests: Any) -> Any:
    """Apply it to the arrays that lie at the same place in each nest of dicts, lists and tuples."""
    first = nests[0]
    if isinstance(first, Mapping):
        return {key: each_array(function, *map(itemgetter(key), nests)) for key in first}
    if isinstance(first, list | tuple):
        parts = [each_array(function, *same) for same in zip(*nests, strict=True)]
        return getattr(first, "_make", type(first))(parts)
    return None if first is None else function(*nests)


class Group(NamedTuple):
    """Rows of one shape. Each array has them on its first axis."""

    inputs: Any
    targets: Any
    size: int

    def take(self, rows: Array | slice) -> "Group":
        size = len(range(self.size)[rows]) if isinstance(rows, slice) else len(rows)
        inputs, targets = each_array(itemgetter(rows), self[:2])
        return Group(inputs, targets, size)

    def filled(self, value: int) -> "Group":
        """One such row that holds nothing of any record."""

        def blank(array: Any) -> Any:
            return array.new_full(array.shape, value) if is_torch(array) else np.full_like(array, value)

        inputs, targets = each_array(blank, self.take(slice(1))[:2])
        return Group(inputs, targets, 1)


class Records(ABC):
    size: int
    batch_size: int
    """The rows that a batch has on average."""
    at_hand: Sequence[Group] = ()
    """All the rows, if they are in memory."""

    @abstractmethod
    def take(self, rows: Array) -> list[Group]: ...


class _Held(Records):
    def __init__(self, groups: Sequence[Group], batch_size: int) -> None:
        self.at_hand, self.batch_size = groups, batch_size
        self.starts = np.cumsum([0, *(group.size for group in groups)]).tolist()
        self.size = self.starts[-1]

    def take(self, rows: Array) -> list[Group]:
        spans = zip(self.at_hand, self.starts, strict=False)
        parts = [(group, rows[(rows >= start) & (rows < start + group.size)] - start) for group, start in spans]
        return [group.take(own) for group, own in parts if len(own)]


class _Fetched(Records):
    """A dataset that is read a row at a time. Each is collated alone, since padding or mixing would join rows."""

    def __init__(self, loader: Loader, indices: Array) -> None:
        self.loader, self.indices, self.size = loader, indices, len(indices)
        source: Any = loader.source
        self.dataset, self.collate, self.batch_size = source.dataset, source.collate_fn, source.batch_size

    def take(self, rows: Array) -> list[Group]:
        from torch.utils.data import default_collate

        items, collate = [self.dataset[index] for index in self.indices[rows].tolist()], self.collate
        batches = [items] if items and collate is default_collate else [[item] for item in items]
        groups = [_group(self.loader, collate(batch)) for batch in batches]
        if any(group.size != len(batch) for group, batch in zip(groups, batches, strict=True)):
            raise InvalidValueError(
                "The collate_fn does not make one row of each item, and dp_sgd would clip an item's rows apart. "
                "Stack the items on a new first axis."
            )
        return _joined(groups)


def records_of(loader: Loader) -> Records:
    source: Any = loader.source
    if hasattr(source, "batch_sampler") and hasattr(source.dataset, "__len__") and not _is_stream(source.dataset):
        records = _of_dataset(loader)
    else:
        items = list(source)
        if len(set(map(id, items))) < len(items):
            raise InvalidValueError(
                "A batch is given more than once, and dp_sgd would protect each copy apart. "
                "Give each row once, and pass epochs= for more passes."
            )
        batches = [_group(loader, item) for item in items]
        records = _Held(_joined(batches), max((batch.size for batch in batches), default=0))
    if not records.size:
        raise InvalidValueError("There are no batches to train on.")
    return records


def _is_stream(dataset: Any) -> bool:
    from torch.utils.data import IterableDataset

    return isinstance(dataset, IterableDataset)


def _of_dataset(loader: Loader) -> Records:
    from torch.utils import data

    source: Any = loader.source
    sampler = source.sampler
    listed = sampler.indices if type(sampler) is data.SubsetRandomSampler else sampler
    if type(sampler) in (data.SequentialSampler, data.RandomSampler):
        listed = range(len(sampler.data_source))
    if not source.batch_size or isinstance(listed, data.Sampler):
        raise InvalidValueError(
            "dp_sgd draws its own batches, with the same chance for every row. "
            "Give it a DataLoader with a batch_size and no sampler, or a list of batches."
        )
    origins: dict[int, list[Array]] = {}
    for dataset, indices in (parts := list(_origins(source.dataset, np.asarray(listed, np.int64)))):
        origins.setdefault(id(dataset), []).append(indices)
    if any(len(np.unique(rows)) < len(rows) for rows in map(np.concatenate, origins.values())):
        raise InvalidValueError("The loader has a row more than once, and dp_sgd would protect each copy apart.")
    dataset, indices = parts[0]
    if len(parts) == 1 and type(dataset) is data.TensorDataset and source.collate_fn is data.default_collate:
        whole = _group(loader, list(dataset.tensors))
        return _Held([whole if len(indices) == whole.size else whole.take(indices)], source.batch_size)
    return _Fetched(loader, np.asarray(listed, np.int64))


def _origins(dataset: Any, indices: Array) -> Iterator[tuple[Any, Array]]:
    """The datasets under any subsets and concatenations, each with those of these rows that it holds."""
    from torch.utils import data

    indices = np.where(indices < 0, indices + len(dataset), indices)
    if type(dataset) is data.Subset:
        yield from _origins(dataset.dataset, np.asarray(dataset.indices, np.int64)[indices])
    elif type(dataset) is data.ConcatDataset:
        for part, stop in zip(dataset.datasets, dataset.cumulative_sizes, strict=True):
            start = stop - len(part)
            yield from _origins(part, indices[(indices >= start) & (indices < stop)] - start)
    else:
        yield dataset, indices


def _group(loader: Loader, item: Any) -> Group:
    inputs, targets = loader.parts(item)
    lengths = set[int]()
    each_array(lambda array: lengths.add(len(array) if getattr(array, "shape", ()) else -1), (inputs, targets))
    if len(lengths) != 1 or -1 in lengths:
        raise InvalidValueError("For dp_sgd a batch must hold only arrays, each with its rows on the first axis.")
    return Group(inputs, targets, lengths.pop())


def _joined(groups: Iterable[Group]) -> list[Group]:
    """One group for each shape of row."""
    alike: dict[str, list[Group]] = {}
    for group in groups:
        alike.setdefault(repr(each_array(lambda a: (a.shape[1:], a.dtype), group[:2])), []).append(group)
    return [
        Group._make([*each_array(_concatenated, *(group[:2] for group in same)), sum(group.size for group in same)])
        for same in alike.values()
    ]


def _concatenated(*arrays: Any) -> Any:
    if not is_torch(arrays[0]):
        return np.concatenate(arrays)
    import torch

    return torch.cat(arrays) if len(arrays) > 1 else arrays[0]
