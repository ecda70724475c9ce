"""The simulator's matrix kernels against NumPy, on sizes that leave every kind of edge."""

from itertools import product
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fedmeld import kernels


def test_products_are_exact_on_integers_and_stay_inside_their_arrays():
    rng = np.random.default_rng(0)

    def framed(height, width):
        frame = np.full((2, height + 2, width + 2), np.nan, np.float32)
        frame[:, 1:-1, 1:-1] = rng.integers(-9, 9, (2, height, width))
        return frame[:, 1:-1, 1:-1]

    for rows, inner, columns in product((1, 5, 13), (1, 16, 37), (1, 3, 64, 83)):
        left, right, others = framed(rows, inner), framed(inner, columns), framed(columns, inner)
        out = framed(rows, columns)
        stepped = out - 0.5 * (left @ right)
        kernels.product(left, right, out, True, 0.5)
        assert_array_equal(out, stepped)
        kernels.product(np.asfortranarray(left), right, out, False, 0.0)
        assert_array_equal(out, left @ right)
        kernels.row_dots(left, others, out)
        assert_array_equal(out, left @ others.mT)
        assert np.isfinite(out.base).sum() == out.size


@pytest.mark.slow
def test_on_a_processor_without_wide_vectors(python, tmp_path):
    check = test_products_are_exact_on_integers_and_stay_inside_their_arrays.__name__
    script = f"{Path(__file__).read_text()}\n{check}()\nprint(kernels.simd.REGISTER_BYTES)"
    assert python(script, NUMBA_CPU_NAME="generic", NUMBA_CACHE_DIR=str(tmp_path)) == "16"
