"""Arithmetic on LoRA's products B·A through their factors."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fedmeld.models.adapters import Padded, Pair, Scaled
from fedmeld.models.budget import budget
from fedmeld.models.tensors import FLOAT64, Array, Remote, Tensor, read_whole

_MOST_STACKED_RANK = 1024

type Factors = tuple[Array, Array]


class Product:
    """What one model's pair of factors adds to a layer: `scaling · B·A`."""

    def __init__(self, pair: Pair, model: Sequence[Tensor], scaling: float) -> None:
        b, a = model[pair.b], model[pair.a]
        if isinstance(b, Scaled):
            scaling, b = scaling * b.ratio, b.tensor
        self.b, self.a = (factor.tensor if isinstance(factor, Padded) else factor for factor in (b, a))
        self.pair, self.rank = pair, pair.rank_of(self.a)
        self.alpha = None if pair.alpha is None else float(read_whole(model[pair.alpha]).item())
        self.scaling = scaling if self.alpha is None else self.alpha / self.rank

    def factors(self) -> Factors:
        """Two float64 matrices with this product, of which the second has orthonormal rows.

        Huge factors that cancel would hide a payload from a Gram matrix. In this form nothing can
        cancel, and both measuring and merging use it.
        """
        if not self.rank:
            return np.zeros((self.pair.sides[0], 0)), np.zeros((0, self.pair.sides[1]))
        basis, triangle = np.linalg.qr(self.pair.matrix(self.a).T)
        return self.pair.matrix(self.b) @ (self.scaling * triangle.T), basis.T


class Formed(Remote):
    """A product as a matrix, whose rows are computed as they are read."""

    def __init__(self, product: Product, factors: Callable[[Product], Factors]) -> None:
        self.product, self.factors, self.shape, self.dtype = product, factors, product.pair.sides, FLOAT64

    def read(self, start: int, stop: int) -> Array:
        (b, a), columns = self.factors(self.product), self.shape[1]
        first = start // columns
        rows: Array = b[first : -(-stop // columns)] @ a
        return rows.reshape(-1)[start - first * columns : stop - first * columns]


class _Stack(NamedTuple):
    """The factors of several products, side by side."""

    rows: list[int]
    b: Array
    a: Array
    starts: Array


def _batches(products: Sequence[Product]) -> Iterator[list[int]]:
    """The rows that have a product, a few at a time, so that memory does not grow with their number."""
    most = min(budget.get() // (128 * sum(products[0].pair.sides)), _MOST_STACKED_RANK)
    batch: list[int] = []
    rank = 0
    for row, product in enumerate(products):
        if batch and rank + product.rank > most:
            yield batch
            batch, rank = [], 0
        batch += [row] if product.rank else []
        rank += product.rank
    if batch:
        yield batch


def _stack(products: Sequence[Product], rows: list[int]) -> _Stack:
    bs, as_ = zip(*(products[row].factors() for row in rows), strict=True)
    return _Stack(rows, np.hstack(bs), np.vstack(as_), np.cumsum([0, *map(len, as_[:-1])]))


def gram(products: Sequence[Product]) -> Array:
    """⟨BᵢAᵢ, BⱼAⱼ⟩ = Σ (BᵢᵀBⱼ) ∘ (AᵢAⱼᵀ)."""
    total, batches = np.zeros((len(products),) * 2), list(_batches(products))
    for place, rows in enumerate(batches):
        one = _stack(products, rows)
        for columns in batches[: place + 1]:
            other = one if columns is rows else _stack(products, columns)
            terms = (one.b.T @ other.b) * (one.a @ other.a.T)
            block = np.add.reduceat(np.add.reduceat(terms, one.starts, axis=0), other.starts, axis=1)
            total[np.ix_(rows, columns)], total[np.ix_(columns, rows)] = block, block.T
    return total


def squares_and_dots(products: Sequence[Product]) -> Array:
    """Only the diagonal of `gram` and its last row, in time that grows with the number of products."""
    last_b, last_a = products[-1].factors()
    each = map(Product.factors, products)
    return np.array([(np.vdot(b, b), np.vdot(b.T @ last_b, a @ last_a.T)) for b, a in each]).T


def combination(pair: Pair, terms: Sequence[tuple[Product, float]]) -> Factors:
    """Factors of `Σ coefficient · product`, of a rank no higher than the layer's shorter side."""
    (outputs, inputs), products = pair.sides, [product for product, _ in terms]
    b, a = np.empty((outputs, 0)), np.empty((0, inputs))
    for rows in _batches(products) if products else ():
        stack = _stack(products, rows)
        weights = np.repeat([terms[row][1] for row in rows], np.diff(stack.starts, append=len(stack.a)))
        b, a = np.hstack([b, stack.b * weights]), np.vstack([a, stack.a])
        if len(a) > min(outputs, inputs):  # by now the product is smaller than its factors
            b, a = as_factors(b @ a)
    return b, a


def as_factors(matrix: Array) -> Factors:
    outputs, inputs = matrix.shape
    return (matrix, np.eye(inputs)) if inputs <= outputs else (np.eye(outputs), matrix)
