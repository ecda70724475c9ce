"""Arithmetic on products B·A through their factors."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fedmeld.lora.adapter import Product
from fedmeld.models.budget import budget
from fedmeld.models.tensors import Array

_MOST_STACKED_RANK = 1024
_NEGLIGIBLE = 1e-12  # relative to the largest of its kind: far below what float32 can hold


class _Stack(NamedTuple):
    """The factors of several products, side by side."""

    rows: list[int]
    b: Array
    a: Array
    starts: Array


def _batches(products: Sequence[Product | None]) -> Iterator[list[int]]:
    """The rows that have a product, a few at a time, so that memory does not grow with their number."""
    batch: list[int] = []
    rank = 0
    for row, product in enumerate(products):
        if product is None:
            continue
        most = min(budget.get() // (128 * sum(product.site.sides)), _MOST_STACKED_RANK)
        if batch and rank + product.a.shape[0] > most:
            yield batch
            batch, rank = [], 0
        batch.append(row)
        rank += product.a.shape[0]
    if batch:
        yield batch


def _stack(products: Sequence[Product | None], rows: list[int]) -> _Stack:
    bs, as_ = zip(*(product.factors() for row in rows if (product := products[row])), strict=True)
    return _Stack(rows, np.hstack(bs), np.vstack(as_), np.cumsum([0, *map(len, as_[:-1])]))


def squared_norms(products: Sequence[Product | None]) -> Array:
    return np.array([np.square(product.factors()[0]).sum() if product else 0.0 for product in products])


def gram(products: Sequence[Product | None]) -> Array:
    """⟨BᵢAᵢ, BⱼAⱼ⟩ = Σ (BᵢᵀBⱼ) ∘ (AᵢAⱼᵀ). A missing product is zero."""
    total, batches = np.zeros((len(products),) * 2), list(_batches(products))
    for place, rows in enumerate(batches):
        one = _stack(products, rows)
        for columns in batches[: place + 1]:
            other = one if columns is rows else _stack(products, columns)
            terms = (one.b.T @ other.b) * (one.a @ other.a.T)
            block = np.add.reduceat(np.add.reduceat(terms, one.starts, axis=0), other.starts, axis=1)
            total[np.ix_(rows, columns)], total[np.ix_(columns, rows)] = block, block.T
    return total


class Factored(NamedTuple):
    b: Array
    a: Array
    kept: float
    lost: float
    """The squared Frobenius norms of B·A, and of what was cut from it. Only for a chosen rank."""


def _independent(rows: Array) -> bool:
    products = rows @ rows.T
    try:
        pivots = np.linalg.cholesky(products).diagonal()
    except np.linalg.LinAlgError:
        return False
    return bool(pivots.min() ** 2 > _NEGLIGIBLE * products.diagonal().max())


def combination(products: Sequence[Product], coefficients: Sequence[float], rank: int | None) -> Factored:
    """`Σ coefficient · product`, exactly or as its nearest matrix of that rank.

    A has rows of length one and B carries the size, so a direction of no weight can still learn.
    """
    outputs, inputs = products[0].site.sides
    b, a = np.empty((outputs, 0)), np.empty((0, inputs))
    for rows in _batches(products):
        stack = _stack(products, rows)
        weights = np.repeat(np.take(coefficients, rows), np.diff(stack.starts, append=len(stack.a)))
        b, a = np.hstack([b, stack.b * weights]), np.vstack([a, stack.a])
        if len(a) > min(outputs, inputs):  # by now the product is smaller than its factors
            b, a = (b @ a, np.eye(inputs)) if inputs <= outputs else (np.eye(outputs), b @ a)
    if rank is None and _independent(b.T) and _independent(a):  # an SVD would find nothing to drop
        lengths = np.linalg.norm(a, axis=1)
        return Factored(b * lengths, a / lengths[:, None], 0.0, 0.0)
    basis, triangle = np.linalg.qr(a.T)
    b = b @ triangle.T
    _, values, turn = np.linalg.svd(np.linalg.qr(b, mode="r"))
    keep = rank or max(int(np.count_nonzero(values > _NEGLIGIBLE * values[0])), 1)
    squares = np.square(values)
    return Factored(b @ turn[:keep].T, turn[:keep] @ basis.T, float(squares[:keep].sum()), float(squares[keep:].sum()))
