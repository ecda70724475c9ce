"""The numba back end."""

from collections.abc import Callable

import numpy as np

from fedmeld.cohort.compiled import mixing, order, reductions
from fedmeld.cohort.compiled.matrix import Matrix
from fedmeld.cohort.compiled.stored import Stored
from fedmeld.cohort.passes import Passes, Point
from fedmeld.models.tensors import Array


class Compiled(Passes[Matrix]):
    rows = staticmethod(Stored)
    squared_norms = staticmethod(reductions.squared_norms)
    gram = staticmethod(reductions.gram)
    tiles = staticmethod(Matrix.deltas)
    ranked = staticmethod(order.Ranked)
    window = staticmethod(order.Window)
    blend = staticmethod(mixing.Blend)
    mixture = staticmethod(mixing.Mixture)
    columns = staticmethod(mixing.Columns)

    def mapped(self, rows: Matrix, function: Callable[[Array], Array], origin: Point | None) -> Matrix:
        return mixing.Transformed(rows, function, origin, np.arange(rows.rows))


COMPILED = Compiled()
