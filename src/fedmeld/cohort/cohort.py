"""What a step sees of a round's updates."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from hashlib import sha256
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fedmeld.cohort import geometry
from fedmeld.cohort.geometry import Geometry
from fedmeld.cohort.passes import NonFiniteError, Passes, Point, Rows, Span, spans
from fedmeld.cohort.points import Excerpt, Joined, Offset, difference
from fedmeld.errors import RoundError, StrategyError
from fedmeld.kernels import threads
from fedmeld.models.tensors import FLOAT64, Array


def normalised(weights: Array) -> Array:
    largest = max(weights.tolist(), default=0.0)
    if not largest > 0:
        raise RoundError("The weights of the updates to be averaged sum to zero.")
    shares: Array = weights / largest  # their own sum might overflow
    shares /= np.add.reduce(shares)
    return shares


class Space(NamedTuple):
    """What all the cohorts of a round share."""

    passes: Passes[Any]
    base: Point | None
    """What is subtracted from a row to give its delta."""
    layers: Callable[[], Mapping[str, Sequence[Span]]]
    """The coordinates of each layer."""


class Cohort:
    """The deltas of n clients, each a vector of `size` numbers, and the passes over them.

    A delta is a client's trained tensors less the global model's, or as they are if there is none.
    A cohort never changes. The methods for filters return a new one and copy no update. The methods
    for rules return a `Point`, which is computed straight into the new model.
    """

    def __init__(
        self,
        rows: Rows,
        space: Space,
        weights: Array,
        names: Sequence[str],
        *,
        norms: Array | None = None,
        geometry: Callable[[], Geometry] | None = None,
    ) -> None:
        self._rows, self._space, self._passes, self._base = rows, space, space.passes, space.base
        self._norms, self._derive_geometry = norms, geometry
        self._geometry: Geometry | None = None
        self.weights = weights
        """One for each update. All are equal if the strategy's rule ignores weights."""
        self.names = names
        """The clients' names. Empty once updates have been grouped."""
        self.size = rows.size

    def __len__(self) -> int:
        return self._rows.rows

    # Measuring

    def norms(self) -> Array:
        """The length of each delta. One pass, in float64."""
        if self._norms is None:
            squares = self._passes.squared_norms(self._rows, self._base)
            if not (squares <= 5 * geometry.LARGEST_SQUARED_NORM).all():
                raise NonFiniteError
            self._norms = np.sqrt(squares)
        return self._norms.copy()

    def dot(self, vector: Array) -> Array:
        """The product of each delta with a vector, or a row of them for each row of a matrix. One pass, in float64."""
        zeros = partial(np.zeros, (*vector.shape[:-1], len(self)))

        def measure(span: Span) -> Array:
            return sum((vector[..., columns] @ tile.T for columns, tile in self._tiles(*span)), zeros())

        total = zeros()
        threads.run(measure, spans(0, self.size, self._rows.span), total.__iadd__)
        return total

    def gram(self) -> Array:
        """The n × n products of the deltas. For distances between them, `geometry` is more exact."""
        return geometry.gram_about(self._passes, self._rows, self._base, geometry.working_dtype(self._rows))

    def geometry(self, exact: bool = False) -> Geometry:
        """The distances between the updates. One pass, or none after `mixed`.

        They are good to about seven digits, or to twelve with `exact`, which takes twice as long.
        """
        if self._geometry is None and self._derive_geometry and not exact:
            self._geometry = self._derive_geometry()
        if self._geometry is None or exact:
            dtype = FLOAT64 if exact else geometry.working_dtype(self._rows)
            self._geometry = geometry.measure(self._passes, self._rows, dtype)
        return self._geometry

    def tiles(self) -> Iterator[tuple[slice, Array]]:
        """The deltas in float64, a few coordinates at a time, each with the slice that it covers."""
        for span in spans(0, self.size, self._rows.span):
            for columns, tile in self._tiles(*span):
                yield columns, tile.copy()

    def matrix(self) -> Array:
        """All the deltas as a plain n × size float64 array. This is the one call that copies them."""
        matrix = np.empty((len(self), self.size))
        for columns, tile in self.tiles():
            matrix[:, columns] = tile
        return matrix

    def layers(self) -> dict[str, "Cohort"]:
        """A cohort for each layer, by its name. In a model without names, each tensor is a layer."""
        self.norms()  # a pass over one layer would not find NaN in the others
        return {name: self._layer(name, ranges) for name, ranges in self._space.layers().items()}

    # For filters

    def map(self, function: Callable[[Array], ArrayLike]) -> "Cohort":
        """Each n × k tile of deltas replaced by what the function makes of it. It runs on threads, in each pass."""
        self.norms()  # the function could hide NaN
        rows = self._passes.mapped(self._rows, lambda tile: _shaped(function(tile), tile.shape), self._base)
        return Cohort(rows, self._space, self.weights, self.names)

    def take(self, rows: ArrayLike) -> "Cohort":
        """Only these updates, given as indices or a mask."""
        kept = np.arange(len(self))[np.asarray(rows) if np.size(rows) else slice(0)]
        names = [self.names[row] for row in kept] if self.names else ()
        norms = None if self._norms is None else self._norms[kept]
        return Cohort(self._rows.take(kept), self._space, self.weights[kept], names, norms=norms)

    def reweighted(self, weights: ArrayLike) -> "Cohort":
        values = self._one_each(weights)
        return Cohort(self._rows, self._space, values, self.names, norms=self._norms, geometry=self.geometry)

    def scaled(self, factors: ArrayLike) -> "Cohort":
        """Each delta times its factor."""
        values = self._one_each(factors)
        if (values == 1).all():
            return self
        rows = self._passes.blend(self._rows, np.ones(len(self), np.int64), values, self._base)
        norms = None if self._norms is None else self._norms * np.abs(values)
        return Cohort(rows, self._space, self.weights, self.names, norms=norms)

    def grouped(self, labels: ArrayLike) -> "Cohort":
        """One update for each label: the weighted mean of those that have it, at their mean weight."""
        _, groups, sizes = np.unique(np.asarray(labels), return_inverse=True, return_counts=True)
        weights = self.weights / (self.weights.max() or 1)
        totals, order = np.bincount(groups, weights), np.argsort(groups, kind="stable")
        shares = np.divide(weights, totals[groups], out=1 / sizes[groups], where=totals[groups] > 0)
        # Deltas rather than models, so that a payload lost to rounding leaves the model where it was.
        rows = self._passes.blend(self._rows.take(order), sizes, shares[order], self._base)
        return Cohort(rows, self._space, totals / sizes, ())

    def mixed(self, mixing: Array) -> "Cohort":
        """Each update replaced by a weighted mean of all: row i of the n × n `mixing` sums to one."""
        if mixing.shape != (len(self), len(self)):
            raise StrategyError(f"A step gave a mixing matrix of shape {mixing.shape} for {len(self)} updates.")
        # Honest clients often get the same mixture, which then costs one row and ties exactly.
        places: dict[bytes, int] = {}
        copies = np.array([places.setdefault(sha256(row.tobytes()).digest(), len(places)) for row in mixing])
        known, distinct = self.geometry(), mixing[np.unique(copies, return_index=True)[1]]
        centre = self._rows.row(known.medoid()[0])
        rows = self._passes.mixture(self._rows, distinct, copies, centre, geometry.working_dtype(self._rows))
        # Deriving the distances costs n a pair, and measuring them anew costs the model's size.
        derive = partial(known.mixed, distinct, copies) if len(self) <= max(self.size, 256) else None
        return Cohort(rows, self._space, self.weights, self.names, geometry=derive)

    def rebased(self, point: Point) -> "Cohort":
        """The same updates as deltas from another point."""
        return Cohort(self._rows, self._space._replace(base=point), self.weights, self.names, geometry=self.geometry)

    # For rules

    def mean(self, weights: ArrayLike | None = None) -> Point:
        """The weighted mean, by the cohort's own weights unless others are given."""
        return self._rows.sum(normalised(self.weights if weights is None else self._one_each(weights)))

    def mean_of(self, rows: ArrayLike) -> Point:
        """The weighted mean of these updates."""
        chosen = np.arange(len(self))[np.asarray(rows)]
        chosen.sort()
        weights = self.weights[chosen]
        # Or a client could stall the round by claiming no weight for the one update that a rule picks.
        equally = not any(weights.tolist()) and self.weights.any()
        return self._rows.take(chosen).sum(normalised(weights + 1 if equally else weights))

    def update(self, row: int) -> Point:
        """One of the updates."""
        return self._rows.row(row)

    def sum(self, coefficients: ArrayLike) -> Point:
        """The global model plus `Σ coefficient · delta`."""
        return self._rows.sum(self._one_each(coefficients), self._base)

    def trimmed_mean(self, trim: int) -> Point:
        """In each coordinate, the mean without the `trim` lowest and the `trim` highest values."""
        return self._ranked(trim, len(self) - 2 * trim)

    def mean_near_median(self, keep: int) -> Point:
        """In each coordinate, the mean of the `keep` values nearest the median. Ties go to the lower."""
        return self._ranked(0, keep)

    def weighted_median(self) -> Point:
        """In each coordinate, the value at half the total weight, or the midpoint of two that meet there."""
        shares = normalised(self.weights)
        return self._passes.window(self._rows, shares, 0.5 - 1e-12, 0.5 + 1e-12, np.sign(shares))

    def weighted_trimmed_mean(self, trim: int) -> Point:
        """As `trimmed_mean`, but the rest are averaged by weight. Equal values rank in the order of the updates."""
        if not 0 <= 2 * trim < np.count_nonzero(self.weights):
            raise RoundError(f"A weighted rule needs more than {2 * trim} updates of positive weight.")
        return self._passes.window(
            self._rows, np.ones(len(self)), trim + 0.5, len(self) - trim - 0.5, normalised(self.weights)
        )

    def reduce(self, function: Callable[[Array], ArrayLike]) -> Point:
        """A point whose delta is made by a function from all n deltas in k coordinates to k values.

        It runs on threads. All clients show the same influence.
        """

        def delta(start: int, stop: int) -> Array:
            return np.concatenate([_shaped(function(tile), tile.shape[1:]) for _, tile in self._tiles(start, stop)])

        return Offset(self._base, delta, self._rows, self.shares)

    def joined(self, points: Sequence[Point]) -> Point:
        """One point from a point for each of `layers()`, in their order."""
        ranges = list(self._space.layers().values())
        if [getattr(p, "size", None) for p in points] != [sum(b - a for a, b in own) for own in ranges]:
            raise StrategyError("joined takes one point for each of cohort.layers(), in their order.")
        return Joined(points, ranges, self._rows)

    def point(self, delta: ArrayLike, shares: Callable[[], Array] | None = None) -> Point:
        """The global model plus a delta computed by other means. All share alike unless `shares` says."""
        vector = np.asarray(delta)
        if vector.shape != (self.size,):
            raise StrategyError(f"A rule must give {self.size} values, not an array of shape {vector.shape}.")
        return Offset(self._base, lambda start, stop: vector[start:stop], self._rows, shares or self.shares)

    def delta(self, point: Point) -> Array:
        """A point less the global model, as a plain vector in the clients' precision."""
        return difference(point, self._base, self._rows.precision)

    def shares(self, coefficients: Array | None = None) -> Array:
        """What coefficients on these updates, equal by default, come to for each client."""
        return self._rows.pull_back(np.ones(len(self)) if coefficients is None else coefficients)

    def _tiles(self, start: int, stop: int) -> Iterator[tuple[slice, Array]]:
        return self._passes.tiles(self._rows, self._base, start, stop)

    def _layer(self, name: str, ranges: Sequence[Span]) -> "Cohort":
        rows = self._passes.columns(self._rows, ranges)
        space = Space(self._passes, self._base and Excerpt(self._base, ranges), lambda: {name: [(0, rows.size)]})
        return Cohort(rows, space, self.weights, self.names)

    def _ranked(self, trim: int, keep: int) -> Point:
        if not trim >= 0 or not 0 < keep <= len(self):  # the kernel does not check its bounds
            raise RoundError(f"Cannot keep {keep} of {len(self)} values in each coordinate.")
        return self._passes.ranked(self._rows, int(trim), len(self) - int(trim), int(keep))

    def _one_each(self, values: ArrayLike) -> Array:
        array = np.array(values, FLOAT64)
        if array.shape != (len(self),):
            raise StrategyError(f"A step gave an array of shape {array.shape} for {len(self)} updates.")
        return array


def _shaped(values: ArrayLike, shape: tuple[int, ...]) -> Array:
    """A copy, since the values may be a view of a tile that is about to be overwritten."""
    array = np.array(values, FLOAT64)
    if array.shape != shape:
        raise StrategyError(f"A step's function on a tile must give shape {shape}, not {array.shape}.")
    return array
