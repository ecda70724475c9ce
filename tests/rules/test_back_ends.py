"""`Passes` is all that a back end must give: one in plain NumPy runs every rule, and agrees with numba's."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fedmeld as fm
from fedmeld.cohort.compiled.backend import COMPILED
from fedmeld.cohort.passes import Passes, Point, Rows
from fedmeld.models.containers import flatten
from fedmeld.round.intake import Intake
from fedmeld.round.run import run
from fedmeld.round.setting import Setting


class Vector(Point):
    def __init__(self, values, shares=None):
        self.values, self.size, self.span, self._shares = values, len(values), 64, shares

    def write(self, start, stop, out):
        out[:] = self.values[start:stop]

    def shares(self):
        return self._shares


def whole(point):
    return 0 if point is None else point.read(0, point.size)


class Dense(Rows):
    def __init__(self, values, mix):
        self.values, self.mix, (self.rows, self.size) = values, mix, values.shape
        self.precision, self.span = values.dtype, 64

    def take(self, rows):
        return Dense(self.values[rows], self.mix[rows])

    def sum(self, coefficients, origin=None):
        return Vector(whole(origin) + coefficients @ (self.values - whole(origin)), self.pull_back(coefficients))

    def pull_back(self, coefficients):
        return coefficients @ self.mix


class Plain(Passes):
    def rows(self, models, starts, precision):
        values = [np.concatenate([tensor.ravel() for tensor in model]) for model in models]
        return Dense(np.array(values, float), np.eye(len(models)))

    def squared_norms(self, rows, centre):
        return self.gram(rows, centre, None).diagonal()

    def gram(self, rows, centre, dtype):
        return (rows.values - whole(centre)) @ (rows.values - whole(centre)).T

    def tiles(self, rows, centre, start, stop):
        yield slice(start, stop), (rows.values - whole(centre))[:, start:stop]

    def ranked(self, rows, low, high, keep):
        values = np.sort(rows.values, axis=0)[low:high]
        nearest = np.abs(values - np.median(values, axis=0)).argsort(axis=0, kind="stable")[:keep]
        return Vector(np.take_along_axis(values, nearest, 0).mean(axis=0))

    def window(self, rows, masses, low, high, weights):
        order = rows.values.argsort(axis=0, kind="stable")
        ends = masses[order].cumsum(axis=0)
        inside = weights[order] * (ends >= low) * (ends - masses[order] <= high)
        return Vector(np.average(np.take_along_axis(rows.values, order, 0), 0, inside))

    def blend(self, rows, sizes, coefficients, origin):
        mix = np.repeat(np.eye(len(sizes)), sizes, axis=1) * coefficients
        return Dense(whole(origin) + mix @ (rows.values - whole(origin)), mix @ rows.mix)

    def mixture(self, rows, weights, copies, centre, dtype):
        return Dense(weights[copies] @ rows.values, weights[copies] @ rows.mix)

    def mapped(self, rows, function, origin):
        return Dense(whole(origin) + function(rows.values - whole(origin)), rows.mix)

    def columns(self, rows, ranges):
        return Dense(np.hstack([rows.values[:, start:stop] for start, stop in ranges]), rows.mix)


class _SquashedByLayer(fm.Rule):
    def combine(self, cohort, context):
        return cohort.joined([layer.map(np.tanh).trimmed_mean(1) for layer in cohort.layers().values()])


@pytest.mark.parametrize(
    "strategy",
    [
        "mean, adam", "median(weighted=True)", "trimmed_mean(f=2, weighted=True)", "arc, nnm, meamed", "multi_krum",
        "bucketing, caf", "clip, geometric_median", "centered_clipping(steps=3)", "fltrust", _SquashedByLayer(),
        "private_mean(1, 0, freeze_buffers=True)",
    ],
)  # fmt: skip
def test_another_back_end_gives_the_same_model(strategy, rng):
    strategy, names = fm.Strategy(strategy), ("a.weight", "b.weight", "b.running_mean")
    base, trusted, *models = ({name: 5 + rng.normal(size=70) for name in names} for _ in range(11))
    updates = [fm.Update(model, rng.uniform(1, 2)) for model in models]
    own, layout = flatten(base).tensors, strategy.layout(flatten(base))
    settings = [Setting(strategy, layout, own, trusted=flatten(trusted).tensors, passes=p) for p in (COMPILED, Plain())]
    assert_allclose(*(run(setting, Intake(setting).admit(updates)).tensors for setting in settings), atol=1e-6)
