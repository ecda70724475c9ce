"""The names, shapes, dtypes and roles of a model's tensors, and checking a model against them."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate, chain, cycle, groupby
from operator import attrgetter, eq

import numpy as np

from fedmeld.errors import MismatchError, ModelError, listing
from fedmeld.models.containers import Flat, positions
from fedmeld.models.roles import matching, usual_buffers
from fedmeld.models.tensors import FLOAT32, FLOAT64, Array, DType, Tensor, chunks, is_floating, largest, read_whole

Shape = tuple[int, ...]

_shape, _dtype = attrgetter("shape"), attrgetter("dtype")


class OutOfRangeError(ModelError):
    """A tensor in another dtype has values that the layout's cannot hold."""


class Part:
    """Some tensors of a model, laid end to end as one vector, with equal dtypes side by side."""

    def __init__(self, indices: Iterable[int], shapes: Sequence[Shape], dtypes: Sequence[DType]) -> None:
        dtype_names = {dtype: dtype.name for dtype in set(dtypes)}
        self.indices = sorted(indices, key=lambda index: dtype_names[dtypes[index]])
        self.starts = np.cumsum([0, *(math.prod(shapes[index]) for index in self.indices)], dtype=np.int64)
        self.size = int(self.starts[-1])
        self.runs: list[tuple[DType, int]] = []
        """Each dtype, with the number of values that have it."""
        self._places: list[tuple[int, int, slice, Shape]] = []
        for dtype, run in groupby(self.indices, dtypes.__getitem__):
            length = 0
            for index in run:
                place = slice(length, length := length + math.prod(shapes[index]))
                self._places.append((index, len(self.runs), place, shapes[index]))
            self.runs.append((dtype, length))
        self.run_starts = list(accumulate((length for _, length in self.runs), initial=0))
        self.precision = FLOAT64 if any(dtype == FLOAT64 for dtype, _ in self.runs) else FLOAT32
        """The narrowest of float32 and float64 that holds every value."""

    def pick(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensors[index] for index in self.indices]

    def allocate(self) -> list[Array]:
        """One flat array for each run."""
        return [np.empty(length, dtype) for dtype, length in self.runs]

    def pack(self, tensors: Sequence[Tensor]) -> list[Array]:
        """A copy of a model's tensors, as runs."""
        runs = self.allocate()
        for index, view in self.split(runs).items():
            view[...] = read_whole(tensors[index])
        return runs

    def split(self, runs: Sequence[Array]) -> dict[int, Array]:
        """The tensors, by their index in the model, as views of the runs."""
        return {index: runs[run][place].reshape(shape) for index, run, place, shape in self._places}


class Layout:
    """What every model in a round must look like, and how each of its tensors is merged.

    *Trained* tensors go through the strategy as one vector. *Buffers* take a mean or a median of
    their own. *Counters*, the integer and boolean tensors, take the lower median. *Local* tensors
    stay on the clients, and keep their first values here.
    """

    def __init__(
        self,
        names: tuple[str, ...],
        shapes: tuple[Shape, ...],
        dtypes: tuple[DType, ...],
        declared: frozenset[str],
        local: frozenset[str],
    ) -> None:
        self.names, self.shapes, self.dtypes = names, shapes, dtypes
        floating = list(map(is_floating, dtypes))
        buffers = declared | usual_buffers(names, shapes, floating)
        shared = [index for index, name in enumerate(names) if name not in local]
        floats = [index for index in shared if floating[index]]
        self.trained = Part((index for index in floats if names[index] not in buffers), shapes, dtypes)
        self.buffers = Part((index for index in floats if names[index] in buffers), shapes, dtypes)
        self.counters = Part((index for index in shared if not floating[index]), shapes, dtypes)
        self.local = Part((index for index, name in enumerate(names) if name in local), shapes, dtypes)
        self.parts = self.trained, self.buffers, self.counters, self.local

    @staticmethod
    def of(
        model: Flat,
        buffers: Iterable[str | int] = (),
        dtypes: tuple[DType, ...] | None = None,
        local: frozenset[str] = frozenset(),
    ) -> "Layout":
        """The layout of a model. `buffers` are patterns for more buffers than are found unaided."""
        declared = model.buffers | matching(model.names, buffers) if buffers else model.buffers
        return _layout(
            model.names, tuple(map(_shape, model.tensors)), dtypes or dtypes_of(model.tensors), declared, local
        )

    def is_exactly(self, models: Sequence[Flat]) -> bool:
        """Whether all have our names in our order, our shapes and our dtypes. A quick test for many."""
        tensors = list(chain.from_iterable(model.tensors for model in models))
        return (
            [model.names for model in models] == [self.names] * len(models)
            # One shape at a time: holding them all would set off the garbage collector.
            and all(map(eq, map(_shape, tensors), cycle(self.shapes)))
            and dtypes_of(tensors) == self.dtypes * len(models)
        )

    def arrange(self, model: Flat) -> list[Tensor]:
        """The model's tensors in our order, once their names and shapes are found to match."""
        tensors = model.tensors
        if model.names != self.names:
            by_name = dict(zip(model.names, tensors, strict=True))
            if by_name.keys() != set(self.names):
                raise MismatchError(_name_mismatch(model.names, self.names))
            tensors = [by_name[name] for name in self.names]
        if tuple(map(_shape, tensors)) != self.shapes:
            for name, tensor, shape in zip(self.names, tensors, self.shapes, strict=True):
                if tensor.shape != shape:
                    raise MismatchError(f"tensor {name!r} has shape {tensor.shape}, not {shape}")
        return tensors

    def check_dtypes(self, tensors: Sequence[Tensor]) -> None:
        """Other dtypes than ours are welcome where ours can hold the values."""
        given = dtypes_of(tensors)
        if given == self.dtypes:
            return
        plain_numbers = not any(map(is_floating, given))
        for name, tensor, dtype in zip(self.names, tensors, self.dtypes, strict=True):
            if tensor.dtype == dtype:
                continue
            _check_supported(name, tensor.dtype)
            # Counters often come back as floats. Larger integer tensors are quantised weights.
            if is_floating(dtype) != is_floating(tensor.dtype) and tensor.shape and not plain_numbers:
                raise MismatchError(f"tensor {name!r} is {tensor.dtype}, not {dtype}")
            if not _holds(dtype, tensor):
                raise OutOfRangeError(f"tensor {name!r} has values that {dtype} cannot hold")

    def copy(self, tensors: Sequence[Tensor]) -> list[Array]:
        """A copy in our dtypes, in this process's memory."""
        return self.assemble(*(part.pack(tensors) for part in self.parts))

    def assemble(self, *runs: Sequence[Array]) -> list[Array]:
        """The model's tensors, from the runs of each of `parts`."""
        tensors: dict[int, Array] = {}
        for part, arrays in zip(self.parts, runs, strict=True):
            tensors.update(part.split(arrays))
        return [tensors[index] for index in range(len(tensors))]

    def completed(self, model: Flat, own: Sequence[Tensor]) -> Flat:
        """The model with `own` local tensors, whether it came with some or without."""
        local = {self.names[index]: own[index] for index in self.local.indices}
        names, shared = model.names, [name for name in self.names if name not in local]
        if self.names == positions(len(self.names)) and names == positions(len(shared)):
            names = tuple(shared)
        tensors = dict(zip(names, model.tensors, strict=True)) | local
        return model._replace(names=tuple(tensors), tensors=list(tensors.values()))

    def conform(self, model: Flat) -> list[Tensor]:
        tensors = self.arrange(model)
        self.check_dtypes(tensors)
        return tensors


def dtypes_of(tensors: Sequence[Tensor]) -> tuple[DType, ...]:
    return tuple(map(_dtype, tensors))


def majority_dtypes(models: Iterable[Sequence[Tensor]]) -> tuple[DType, ...]:
    """For each tensor, the dtype of most models, so that a few can neither widen nor narrow the result."""
    kinds = Counter(map(dtypes_of, models))
    columns = list(zip(*map(_as_numbers, kinds), strict=True))
    chosen = {column: _majority_dtype(column, kinds.values()) for column in set(columns)}
    return tuple(chosen[column] for column in columns)


def _majority_dtype(given: Sequence[DType], counts: Iterable[int]) -> DType:
    """Without a majority, the narrowest dtype that holds more than half."""
    floats: Counter[DType] = Counter()
    integers: Counter[DType] = Counter()
    for dtype, count in zip(given, counts, strict=True):
        if _is_supported(dtype):
            (floats if is_floating(dtype) else integers)[dtype] += count
    votes = max(floats, integers, key=Counter.total)
    [(usual, count)] = votes.most_common(1)
    if 2 * count > votes.total():
        return usual
    widths = sorted(dtype.itemsize for dtype in votes.elements())
    held = [dtype for dtype in votes if dtype.itemsize <= widths[len(widths) // 2]]
    return np.result_type(*held) if votes is integers else FLOAT64 if FLOAT64 in held else FLOAT32


def _as_numbers(dtypes: tuple[DType, ...]) -> tuple[DType, ...]:
    """A model with no floating tensor at all is plain numbers."""
    if all(dtype.kind in "iub" for dtype in dtypes):
        return (FLOAT64,) * len(dtypes)
    return tuple(dtype if dtype.isnative else dtype.newbyteorder() for dtype in dtypes)


@lru_cache(maxsize=16)
def _layout(
    names: tuple[str, ...],
    shapes: tuple[Shape, ...],
    dtypes: tuple[DType, ...],
    declared: frozenset[str],
    local: frozenset[str],
) -> Layout:
    for name, dtype in zip(names, dtypes, strict=True):
        _check_supported(name, dtype)
    return Layout(names, shapes, _as_numbers(dtypes), declared, local)


def _is_supported(dtype: DType) -> bool:
    return is_floating(dtype) or dtype.kind in "iub"


def _check_supported(name: str, dtype: DType) -> None:
    if not _is_supported(dtype):
        held = "text or other objects" if dtype.kind in "OUS" else str(dtype)
        raise ModelError(f"tensor {name!r} holds {held}; only floats of 16 to 64 bits, integers and booleans merge")


def _holds(dtype: DType, tensor: Tensor) -> bool:
    if not is_floating(dtype):
        with np.errstate(invalid="ignore"):
            return all(np.array_equal(values.astype(dtype), values) for values in chunks(tensor))
    if dtype == FLOAT64 or (is_floating(tensor.dtype) and largest(tensor.dtype) <= largest(dtype)):
        return True
    extremes = (max(float(values.max()), -float(values.min())) for values in chunks(tensor))
    return not any(largest(dtype) < extreme < math.inf for extreme in extremes)  # NaN and infinity are found later


def _name_mismatch(given: Sequence[str], expected: Sequence[str]) -> str:
    given_set, expected_set = set(given), set(expected)
    missing = [name for name in expected if name not in given_set]
    extra = [name for name in given if name not in expected_set]
    for wrapper, prefix in (("DataParallel", "module."), ("torch.compile", "_orig_mod.")):
        if {name.removeprefix(prefix) for name in given} == {name.removeprefix(prefix) for name in expected}:
            return f"its tensor names differ by the prefix {prefix!r} that {wrapper} adds; save the inner module"
    lacks = f"lacks tensor {listing(missing)}" if missing else ""
    adds = f"has the unexpected tensor {listing(extra)}" if extra else ""
    return "it " + " and ".join(filter(None, (lacks, adds)))
