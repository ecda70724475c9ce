"""A linear layer's products for a block of clients, in float32. Each row of an array must be contiguous."""

import numpy as np

from fedmeld import kernels
from fedmeld.models.tensors import Array

MOST_ROWS = 128
"""With a larger batch, BLAS earns back the time that it spends on packing."""


def forward(inputs: Array, weight: Array) -> Array:
    """`inputs @ weight.mT`, also for one model with no axis of clients."""
    if weight.ndim == 2 or inputs.shape[1] > MOST_ROWS:
        return inputs @ weight.mT
    outputs = np.empty((*inputs.shape[:2], weight.shape[1]), np.float32)
    kernels.row_dots(inputs, weight, outputs)
    return outputs


def backward(error: Array, weight: Array) -> Array:
    """`error @ weight`."""
    if error.shape[1] > MOST_ROWS:
        return error @ weight
    below = np.empty((*error.shape[:2], weight.shape[2]), np.float32)
    kernels.product(error, weight, below, False, 0.0)
    return below


def weight_gradient(error: Array, inputs: Array, out: Array, rate: float | None) -> None:
    """Write `error.mT @ inputs`, or subtract that times a rate."""
    if error.shape[1] <= MOST_ROWS:
        kernels.product(error.mT, inputs, out, rate is not None, rate or 0.0)
    elif rate is None:
        np.matmul(error.mT, inputs, out=out)
    else:
        out -= np.float32(rate) * (error.mT @ inputs)


def descend(w: Array, direction: Array, rate: float) -> None:
    """`w -= rate · direction`, for a whole block."""
    kernels.descend(w.reshape(-1), direction.reshape(-1), w.dtype.type(rate))
