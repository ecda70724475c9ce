"""The names, shapes, dtypes and roles of a model's tensors, and checking a model against them."""

import math
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate, chain, compress, cycle, groupby
from operator import attrgetter, eq

import numpy as np

from fedmeld.errors import BadValuesError, MismatchError, listing
from fedmeld.models import quantised
from fedmeld.models.adapters import SCALING, VARIANT, Pair, described, factor_pairs, not_a_product, saved_name
from fedmeld.models.containers import Flat, names_by_place, positions
from fedmeld.models.dtypes import as_numbers, check_supported, dtypes_of, holds
from fedmeld.models.naming import layers_of, plain_names
from fedmeld.models.roles import Roles, ties_of
from fedmeld.models.tensors import FLOAT32, FLOAT64, Array, DType, Tensor, is_floating, read_whole

type Shape = tuple[int, ...]

_shape = attrgetter("shape")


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

    @cached_property
    def largest(self) -> tuple[int, int, int]:
        """The largest tensor's index in the model, where it begins, and its size."""
        place = int(np.diff(self.starts).argmax())
        return self.indices[place], int(self.starts[place]), int(self.starts[place + 1] - self.starts[place])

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

    `trained` tensors go through the strategy as one vector. `buffers`, the statistics, take a mean or a median of
    their own. `counters`, the integer and boolean tensors, take the lower median. `local` and `frozen` tensors keep
    the server's values. A tied tensor is in one of these under its first name only.
    """

    def __init__(
        self, names: tuple[str, ...], shapes: tuple[Shape, ...], dtypes: tuple[DType, ...], roles: Roles
    ) -> None:
        self.names, self.shapes, self.dtypes, self.roles = names, shapes, dtypes, roles
        self.places = {name: index for index, name in enumerate(names)}
        self.ties = {self.places[name]: self.places[first] for name, first in roles.ties}
        """The index of each further name of a tensor, with that of its first."""
        self.kept = [index for index, name in enumerate(names) if name in roles.local or name in roles.frozen]
        """The tensors that no update changes."""
        members: dict[str, list[int]] = {"trained": [], "statistic": [], "counter": [], "local": [], "frozen": []}
        for index in range(len(names)):
            if index not in self.ties:
                members[self._merged_as(index)].append(index)
        self.parts = tuple(Part(indices, shapes, dtypes) for indices in members.values())
        self.trained, self.buffers, self.counters, self.local, self.frozen = self.parts

    @staticmethod
    def of(model: Flat, roles: Roles = Roles(), dtypes: tuple[DType, ...] | None = None) -> "Layout":  # noqa: B008
        return _layout(model.names, tuple(map(_shape, model.tensors)), dtypes or dtypes_of(model.tensors), roles)

    def _merged_as(self, index: int) -> str:
        name, roles = self.names[index], self.roles
        if name in roles.local or name in roles.frozen:
            return "local" if name in roles.local else "frozen"
        return (
            "counter" if not is_floating(self.dtypes[index]) else "statistic" if name in roles.statistics else "trained"
        )

    def role(self, index: int) -> str:
        """A tensor's role, in a word."""
        paired = any(self.names[index] in pair for pair in self.roles.pairs)
        return "tied" if index in self.ties else "factor" if paired else self._merged_as(index)

    @property
    def merged_size(self) -> int:
        """The length of the vector that the strategy's steps see."""
        products = sum(math.prod(pair.sides) for pair in self.pairs)
        return (
            self.trained.size
            + products
            - sum(math.prod(self.shapes[k]) for k in self.factors.intersection(self.trained.indices))
        )

    @cached_property
    def pairs(self) -> list[Pair]:
        """LoRA's products. Raises if any of the factors cannot be merged as one."""
        if not self.roles.pairs:
            return []
        ties = dict(self.roles.ties)
        # A whole layer under a second name is merged once, but one factor cannot follow two products.
        own = [pair for pair in self.roles.pairs if tuple(map(ties.get, pair)) not in self.roles.pairs]
        if shared := [name for pair in own for name in pair if name in ties]:
            raise not_a_product(f"the factor {shared[0]!r:.120} is tied to {ties[shared[0]]!r:.120}")
        if variant := dict(self.roles.about).get(VARIANT):
            raise not_a_product(f"its setting {variant!r:.60} is on")
        pairs = described(own, self.places, self.shapes)
        return [pair._replace(alpha=None) for pair in pairs] if SCALING in dict(self.roles.about) else pairs

    @cached_property
    def factors(self) -> frozenset[int]:
        """The tensors that make up the products."""
        return frozenset(index for pair in self.pairs for index in (pair.b, pair.a, pair.alpha) if index is not None)

    @cached_property
    def layers(self) -> dict[str, list[tuple[int, int]]]:
        """The ranges that each layer has in the vector of trained tensors."""
        starts, names = self.trained.starts.tolist(), [self.names[index] for index in self.trained.indices]
        filled = {name: [k for k in own if starts[k] < starts[k + 1]] for name, own in layers_of(names).items()}
        return {name: [(starts[k], starts[k + 1]) for k in own] for name, own in filled.items() if own}

    def is_exactly(self, models: Sequence[Flat]) -> bool:
        """Whether all have our names in our order, our shapes and our dtypes. A quick test for many."""
        tensors = list(chain.from_iterable(model.tensors for model in models))
        return (
            [model.names for model in models] == [self.names] * len(models)
            # One shape at a time: holding them all would set off the garbage collector.
            and all(map(eq, map(_shape, tensors), cycle(self.shapes)))
            and dtypes_of(tensors) == self.dtypes * len(models)
        )

    def arrange(self, model: Flat, own: Sequence[Tensor] = (), unchanged: Collection[str] = ()) -> list[Tensor]:
        """The model's tensors in our order, once their names and shapes are found to match.

        Given our `own` tensors, they stand for the local and frozen ones, and for those named as `unchanged`.
        """
        tensors = model.tensors if model.names == self.names else self._paired(model, own, unchanged)
        if own and self.kept:
            tensors = tensors.copy()
            for index in self.kept:
                tensors[index] = own[index]
        if tuple(map(_shape, tensors)) != self.shapes:
            for name, tensor, shape in zip(self.names, tensors, self.shapes, strict=True):
                if tensor.shape != shape:
                    raise MismatchError(f"tensor {name!r} has shape {tensor.shape}, not {shape}")
        return tensors

    def _paired(self, model: Flat, own: Sequence[Tensor], unchanged: Collection[str]) -> list[Tensor]:
        spare = [self.roles.local, self.roles.local.union(self.roles.frozen, unchanged)] if own else []
        ours = dict(zip(model.names, self._as_we_name(model, spare), strict=True))
        found = dict(zip(ours.values(), model.tensors, strict=True))
        for tie in ties_of(model) if found.keys() - self.places.keys() else ():  # we may know one name of several
            for name, twin in (tie, tie[::-1]):
                if ours[name] not in self.places and ours[twin] in found:
                    found.pop(ours[name], None)
        if self.roles.pairs and model.module is not None:  # an adapter alone has no place for its base model
            fixed = {name for name, p in model.module.named_parameters(remove_duplicate=False) if not p.requires_grad}
            fixed |= {name for name, _ in model.module.named_buffers(remove_duplicate=False)}
            found = {name: tensor for name, tensor in found.items() if name in self.places or name not in fixed}
        for name, first in self.roles.ties:  # a safetensors file has only one name for a tensor
            if name in found:
                found.setdefault(first, found[name])
        for name, first in self.roles.ties:
            if first in found:
                found.setdefault(name, found[first])
        for name in spare[-1].intersection(self.names) if spare else ():
            found.setdefault(name, own[self.places[name]])
        if found.keys() != self.places.keys():
            missing, extra = [n for n in self.names if n not in found], [n for n in found if n not in self.places]
            lacks = f"lacks tensor {listing(missing)}" if missing else ""
            adds = f"has the unexpected tensor {listing(extra)}" if extra else ""
            raise MismatchError("it " + " and ".join(filter(None, (lacks, adds))))
        return [found[name] for name in self.names]

    def _as_we_name(self, model: Flat, spare: Sequence[Collection[str]]) -> Sequence[str]:
        """A list that leaves out the `spare` tensors has closed the gaps."""
        ours, given = dict(zip(plain_names(self.names), self.names, strict=True)), plain_names(model.names)
        if set(given) == set(positions(len(given))) and ours.keys() == set(places := positions(len(ours))):
            for omitted in spare:
                if len(sent := [ours[place] for place in places if ours[place] not in omitted]) == len(given):
                    return [sent[int(place)] for place in given]
        if not ours.keys() >= set(given) and set(by_place := names_by_place(model)) == self.places.keys():
            return by_place
        if factor_pairs(self.names) and not ours.keys() >= set(given):  # PEFT's files name tensors unlike its modules
            saved = {saved_name(plain): name for plain, name in ours.items()}
            if len(saved) == len(ours) and len(set(map(saved_name, given))) == len(given):
                ours, given = saved, tuple(map(saved_name, given))
        return [ours.get(plain, name) for plain, name in zip(given, model.names, strict=True)]

    def check_dtypes(self, tensors: Sequence[Tensor]) -> None:
        """Other dtypes than ours are welcome where ours can hold the values."""
        given = dtypes_of(tensors)
        if given == self.dtypes:
            return
        plain_numbers = not any(map(is_floating, given))
        for name, tensor, dtype in zip(self.names, tensors, self.dtypes, strict=True):
            if tensor.dtype == dtype:
                continue
            check_supported(name, tensor.dtype)
            # Counters often come back as floats. Larger integer tensors are quantised weights.
            if is_floating(dtype) != is_floating(tensor.dtype) and tensor.shape and not plain_numbers:
                raise MismatchError(f"tensor {name!r} is {tensor.dtype}, not {dtype}")
            if not holds(dtype, tensor):
                raise BadValuesError(f"tensor {name!r} has values that {dtype} cannot hold")

    def copy(self, tensors: Sequence[Tensor]) -> list[Array]:
        """A copy in our dtypes, in this process's memory."""
        return self.assemble([part.pack(tensors) for part in self.parts])

    def assemble[T](self, runs: Sequence[Sequence[Array]], kept: Sequence[T] = ()) -> list[Array | T]:
        """The model's tensors, from the runs of the first few `parts`, and from `kept` for the others."""
        tensors: dict[int, Array | T] = {index: kept[index] for index in self.kept} if kept else {}
        for part, arrays in zip(self.parts, runs, strict=False):
            if part.indices:
                tensors.update(part.split(arrays))
        return [tensors[self.ties.get(index, index)] for index in range(len(self.names))]

    def with_whole_counters(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Arithmetic on a whole model leaves its integer tensors as floats. These are rounded back."""
        restored = list(tensors)
        for index, (tensor, dtype) in enumerate(zip(tensors, self.dtypes, strict=True)):
            if is_floating(tensor.dtype) and not is_floating(dtype):
                rounded = np.asarray(np.rint(read_whole(tensor)))
                with np.errstate(invalid="ignore"):
                    cast = rounded.astype(dtype)
                restored[index] = cast if np.array_equal(cast, rounded) else tensor
        return restored

    def conform(self, model: Flat) -> list[Tensor]:
        tensors = self.arrange(model)
        self.check_dtypes(tensors)
        return tensors


@lru_cache(maxsize=16)
def _layout(names: tuple[str, ...], shapes: tuple[Shape, ...], dtypes: tuple[DType, ...], roles: Roles) -> Layout:
    merged = [name not in roles.frozen for name in names]  # a quantised base is welcome where it stays as it is
    for name, dtype, is_merged in zip(names, dtypes, merged, strict=True):
        check_supported(name if is_merged or dtype.kind not in "iu" else "", dtype)
    quantised.check_tensors(*(list(compress(each, merged)) for each in (names, shapes, dtypes)))  # type: ignore[arg-type]
    return Layout(names, shapes, as_numbers(dtypes), roles)
