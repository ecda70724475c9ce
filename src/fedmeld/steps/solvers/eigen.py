"""Top eigenvalues of covariances, from the Gram matrix."""

from itertools import combinations

import numpy as np

from fedmeld.models.tensors import Array

_MOST_ROWS_FOR_DENSE = 128
_MOST_ROWS_FOR_EXACT_AXES = 48
_BATCH_VALUES = 1 << 18


def top_eigenpair(matrix: Array) -> tuple[float, Array]:
    scale = float(matrix.diagonal().max())
    if not scale > 0:
        return 0.0, np.zeros(len(matrix))
    if len(matrix) <= _MOST_ROWS_FOR_DENSE:
        values, vectors = np.linalg.eigh(matrix / scale)
    else:
        from scipy.sparse.linalg import eigsh

        start = np.random.default_rng(0).standard_normal(len(matrix))
        values, vectors = eigsh(matrix / scale, k=1, which="LA", v0=start, tol=1e-12)
    return float(values[-1]) * scale, vectors[:, -1]


def principal_scores(gram: Array, count: int) -> Array:
    """Each row's coordinates on the `count` axes along which the rows vary most.

    For many rows, a few steps of subspace iteration find the axes. They are exact where an axis stands out.
    """
    if len(gram) <= _MOST_ROWS_FOR_EXACT_AXES:
        values, vectors = np.linalg.eigh(_centred(gram))
        images = vectors * values
    else:
        images = np.random.default_rng(0).standard_normal((len(gram), count + 6))
        for _ in range(3):
            basis = np.linalg.qr(images - images.mean(axis=0)).Q
            basis -= basis.mean(axis=0)  # the columns that fill out a low rank may be anything
            images = (basis.T @ gram).T
            images -= images.mean(axis=0)
        values, turn = np.linalg.eigh(basis.T @ images)
        images = images @ turn
    scores: Array = (images / np.sqrt(values.clip(1e-12)))[:, len(values) - count :]
    return scores


def _centred(gram: Array) -> Array:
    """Gram matrices, on the last two axes, each about the mean of its own rows."""
    centred: Array = gram - gram.mean(axis=-1, keepdims=True)
    centred -= centred.mean(axis=-2, keepdims=True)
    return centred


def least_varying(gram: Array, f: int) -> Array:
    """The n − f rows whose scatter matrix has the least top eigenvalue. Of equal subsets, the first."""
    count = len(gram)
    # Reversed, the dropped sets list the kept ones in lexicographic order.
    dropped = np.fromiter(combinations(range(count), f), (np.int32, (f,)))[::-1]

    def masks(subsets: Array) -> Array:
        kept = np.ones((len(subsets), count), bool)
        np.put_along_axis(kept, subsets, False, axis=1)
        return kept

    start = top_eigenpair(_centred(gram))[1]
    batches = np.array_split(dropped, -(-len(dropped) * count // _BATCH_VALUES))
    bounds = np.concatenate([_lower_bounds(gram, masks(batch), start) for batch in batches])

    # Few subsets need their exact value: those whose bound is below the best found so far.
    order, best, done = np.argsort(bounds, kind="stable"), (np.inf, 0), 0
    while done < len(order) and bounds[order[done]] * (1 - 1e-9) <= best[0] and best[0] > 0:
        batch = order[done : done + max(min(done, _BATCH_VALUES // count**2), 1)]
        rows = masks(dropped[batch]).nonzero()[1].reshape(len(batch), -1)
        scatters = _centred(gram[rows[:, :, None], rows[:, None, :]])  # select, then centre
        values = (
            np.linalg.eigvalsh(scatters)[:, -1]
            if count <= _MOST_ROWS_FOR_DENSE
            else [top_eigenpair(scatter)[0] for scatter in scatters]
        )
        best, done = min(best, *zip(map(float, values), batch.tolist(), strict=True)), done + len(batch)
    return np.flatnonzero(masks(dropped[[best[1]]])[0])


def _lower_bounds(gram: Array, kept: Array, start: Array) -> Array:
    """Rayleigh quotients after a few power steps from the whole cohort's eigenvector."""
    products = np.broadcast_to(start, kept.shape)
    for _ in range(4):
        vectors = products * kept
        vectors -= vectors.sum(axis=1, keepdims=True) / kept[0].sum()
        vectors *= kept
        vectors /= np.abs(vectors).max(axis=1, keepdims=True).clip(min=1e-300)
        products = vectors @ gram
    squares = np.einsum("ij,ij->i", vectors, vectors)
    # A vector that is only rounding does not sum to zero, and then bounds nothing.
    sound = np.abs(vectors.sum(axis=1)) < 1e-12 * kept.shape[1]
    bounds: Array = np.einsum("ij,ij->i", vectors, products) / squares.clip(min=1) * sound
    return bounds
