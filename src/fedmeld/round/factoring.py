"""From a merged product back to factors that clients can go on training.

B·A equals (B·M⁻¹)(M·A) for any invertible M, and the size of a training step depends on the choice. So A takes the
singular values of a typical client's A, and turns from it only as far as the product requires.
"""

import math
from collections.abc import Sequence
from statistics import median_low
from typing import NamedTuple

import numpy as np

from fedmeld.models.adapters import Pair, Rank
from fedmeld.models.tensors import FLOAT64, Array, DType, Tensor
from fedmeld.round.products import Factors, Product

_FLOOR = 1e-3  # of a factor's singular values, relative to its largest, so that the other factor stays bounded
_INDEPENDENT = 1e-12


class Factored(NamedTuple):
    b: Array
    a: Array
    kept: float = 0.0
    lost: float = 0.0
    """The squared Frobenius norms of B·A, and of what was cut from it. Both are zero for an exact rank."""


def factored(b: Array, a: Array, rank: Rank, like: Sequence[Product], dtype: DType) -> Factored:
    """The nearest matrix of that rank to b·a, as factors in the manner of those products'."""
    usual = median_low(product.rank for product in like)
    if rank == "exact" and len(a) > usual and _independent(b.T) and _independent(a):  # there is nothing to drop
        lengths = np.linalg.norm(a, axis=1) / _row_length(like)
        return Factored(b * lengths, a / lengths[:, None])
    b, a, lost = _principal(b, a, len(a) if rank == "exact" else rank or usual)
    squares = np.square(b).sum(axis=0)
    # Below this, a direction is rounding error, and it is better left where the clients have it.
    real = squares > (1e-12 if dtype == FLOAT64 else 2e-7) ** 2 * squares.max(initial=0)
    needed = int(real.sum()) if rank == "exact" or not real.any() else len(a)
    target = min(rank, max(needed, usual)) if isinstance(rank, int) else max(needed, usual)
    sizes = (0.0, 0.0) if rank == "exact" else (float(squares.sum()), lost)
    if 0 < target <= usual:
        return Factored(
            *_like(b[:, real], a[real], [product for product in like if product.rank == usual], target), *sizes
        )
    length, kept = _row_length(like), real if needed < len(a) else slice(None)
    return Factored(b[:, kept] / length, a[kept] * length, *sizes)


def _independent(rows: Array) -> bool:
    products = rows @ rows.T
    try:
        pivots = np.linalg.cholesky(products).diagonal()
    except np.linalg.LinAlgError:
        return False
    return bool(pivots.min() ** 2 > _INDEPENDENT * products.diagonal().max())


def _principal(b: Array, a: Array, most: int) -> tuple[Array, Array, float]:
    """The product's strongest directions as orthonormal rows of a, and the squared norm of the rest."""
    if not len(a):
        return b, a, 0.0
    basis, triangle = np.linalg.qr(a.T)
    b = b @ triangle.T
    turn = np.linalg.eigh(b.T @ b).eigenvectors[:, ::-1]  # several times as fast as an SVD
    b = b @ turn
    return b[:, :most], (basis @ turn[:, :most]).T, float(np.square(b[:, most:]).sum())


def _row_length(like: Sequence[Product]) -> float:
    lengths = [float(np.linalg.norm(p.pair.matrix(p.a))) / math.sqrt(p.rank) for p in like if p.rank]
    return median_low(lengths or [0.0]) or 1.0


def _like(b: Array, a: Array, like: Sequence[Product], rank: int) -> Factors:
    """The random factor is the one to keep. A factor that starts at zero has no scale of its own."""
    pair = like[0].pair
    if not pair.starts_from_b:
        typical, spread = _typical([product.a for product in like], pair, transpose=False)
        if spread > _FLOOR:
            return _turned(b, a, typical[:rank])
    other, other_spread = _typical([product.b for product in like], pair, transpose=True)
    if not pair.starts_from_b and spread >= other_spread:
        return _turned(b, a, typical[:rank])
    basis, triangle = np.linalg.qr(b)
    a, b = _turned((triangle @ a).T, basis.T, other[:rank])
    return b.T, a.T


def _typical(factors: Sequence[Tensor], pair: Pair, transpose: bool) -> tuple[Array, float]:
    """The factor whose singular values are nearest their medians, and its least one over its largest."""

    def rows(factor: Tensor) -> Array:
        return pair.matrix(factor).T if transpose else pair.matrix(factor)

    grams = [
        matrix @ matrix.T if len(matrix) <= matrix.shape[1] else matrix.T @ matrix for matrix in map(rows, factors)
    ]
    values = np.sqrt(np.linalg.eigvalsh(np.nan_to_num(grams)).clip(0))
    chosen = np.abs(values - np.sort(values, axis=0)[(len(values) - 1) // 2]).sum(axis=1).argmin()
    return rows(factors[chosen]), float(values[chosen, 0] / (values[chosen, -1] or 1))


def _turned(b: Array, a: Array, reference: Array) -> Factors:
    """Factors of b·a, where a has orthonormal rows. The second is the reference, turned until it spans those rows."""
    mixing, values, basis = np.linalg.svd(reference, full_matrices=False)
    values = np.maximum(values, _FLOOR * values[0]) if values[0] else np.ones_like(values)
    ours, _, theirs = np.linalg.svd(basis @ a.T)
    # Each principal vector of the reference's row space that has a partner in a's gives way to it.
    basis = ours @ np.vstack([theirs @ a, ours[:, len(a) :].T @ basis])
    return b @ ((a @ basis.T / values) @ mixing.T), mixing * values @ basis
