"""Rules that work by layer or by tile, against plain NumPy, in memory and from files."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fedmeld as fm


class _ByLayer(fm.Rule):
    rule: str

    def combine(self, cohort, context):
        context.f = 1
        return cohort.joined([fm.Strategy(self.rule).rule.combine(own, context) for own in cohort.layers().values()])


class _Vote(fm.Rule):
    def combine(self, cohort, context):
        return cohort.reduce(lambda tile: np.sign(np.sign(tile).sum(axis=0)))


class _Centred(fm.Filter):
    def apply(self, cohort, context):
        return cohort.map(lambda tile: np.tanh(tile - tile.mean(axis=0)))


LAYERS = {"a": ["a.weight", "a.bias"], "b": ["b.weight", "b.empty", "b.bias"], "c": ["c.weight"]}


def model(rng):
    """Tensors are laid out by dtype, so the layer `a` lies in two pieces."""
    shapes = {"a.weight": (300, 500), "a.bias": 7, "b.weight": (9, 1001), "b.empty": 0, "b.bias": 1, "c.weight": 33}
    return {name: rng.normal(size=shape).astype("f8" if name == "a.bias" else "f4") for name, shape in shapes.items()}


@pytest.fixture(params=["memory", "files"])
def given(request, tmp_path):
    def given(models):
        for k, each in enumerate(models if request.param == "files" else ()):
            np.savez(tmp_path / f"{k}.npz", **each)
        return sorted(tmp_path.glob("?.npz")) or models

    return given


@pytest.mark.parametrize("before", ["", "clip(100), ", "nnm(f=1), "])
@pytest.mark.parametrize("rule", ["krum(f=1)", "median", "cge(f=1)", "geometric_median"])
def test_by_layer_is_the_rule_on_each_layer_alone(rule, before, given, rng):
    base, *models = (model(rng) for _ in range(7))
    merged = fm.aggregate(given(models), fm.Strategy(*filter(None, [before]), _ByLayer(rule=rule)), base=base)
    deltas = np.array([np.concatenate([(m[name] - base[name].astype("f8")).ravel() for name in base]) for m in models])
    if before.startswith("clip"):
        deltas *= np.minimum(1, 100 / np.linalg.norm(deltas, axis=1, keepdims=True))
    elif before:
        deltas = np.array([deltas[np.linalg.norm(deltas - own, axis=1).argsort()[:5]].mean(axis=0) for own in deltas])
    parts = dict(zip(base, np.split(deltas, np.cumsum([t.size for t in base.values()])[:-1], axis=1), strict=True))
    for names in LAYERS.values():
        own = np.hstack([parts[name] for name in names])
        expected = fm.aggregate(own, rule, base=np.zeros(own.shape[1]))
        assert_allclose(np.concatenate([(merged[name] - base[name]).ravel() for name in names]), expected, atol=2e-4)


def test_map_and_reduce(given, rng):
    base, *models = (model(rng) for _ in range(6))
    inputs = given(models)
    voted = fm.aggregate(inputs, _Vote(), base=base)
    chosen = fm.aggregate(inputs, fm.Strategy(_Centred(), "median"), base=base)
    for name, origin in base.items():
        deltas = np.array([each[name] for each in models], "f8") - origin
        assert_allclose(voted[name], origin + np.sign(np.sign(deltas).sum(axis=0)), atol=1e-6)
        assert_allclose(chosen[name], origin + np.median(np.tanh(deltas - deltas.mean(axis=0)), axis=0), atol=1e-6)


def test_a_mapped_cohort_keeps_seeing_the_rows_that_a_rule_drops(rng):
    rows = rng.normal(size=(5, 40))
    mapped = np.tanh(rows - rows.mean(axis=0))
    assert_allclose(fm.aggregate(rows, fm.Strategy(_Centred(), "krum(f=1)")), fm.aggregate(mapped, "krum(f=1)"))


@pytest.mark.parametrize("strategy", [_ByLayer(rule="krum(f=1)"), _Vote(), fm.Strategy(_Centred(), "median")])
def test_nan_in_any_layer_costs_a_model_its_place(strategy, rng):
    models = [model(rng) for _ in range(6)]
    expected = fm.aggregate(models[1:], strategy)
    models[0]["b.bias"][0] = np.nan
    with pytest.warns(fm.FedmeldWarning, match="Left out model '0'"):
        assert_array_equal(fm.aggregate(models, strategy)["a.weight"], expected["a.weight"])


def test_influence_by_layer_follows_the_layers_sizes():
    far = {"big": np.full(30, 9.0), "small": np.full(10, 9.0)}
    models = [far | {"big": np.ones(30)}, far | {"small": np.ones(10)}]

    class _Shortest(fm.Rule):
        def combine(self, cohort, context):
            return cohort.joined([own.update(own.norms().argmin()) for own in cohort.layers().values()])

    report = fm.Server({name: 0 * tensor for name, tensor in far.items()}, _Shortest()).step(models)
    assert report.influence == {"0": 0.75, "1": 0.25}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda cohort: cohort.reduce(lambda tile: tile), "must give shape"),
        (lambda cohort: cohort.map(lambda tile: tile[0]).mean(), "must give shape"),
        (lambda cohort: cohort.joined([cohort.mean()]), "one point for each"),
    ],
)
def test_a_wrong_shape_is_named(make, message):
    class _Wrong(fm.Rule):
        def combine(self, cohort, context):
            return make(cohort)

    with pytest.raises(fm.StrategyError, match=message):
        fm.aggregate([[np.ones(2), np.ones(3)] for _ in range(3)], _Wrong())


@pytest.mark.slow
@pytest.mark.parametrize("strategy", [_ByLayer(rule="krum(f=1)"), _Vote(), fm.Strategy(_Centred(), "median")])
def test_they_run_out_of_core(strategy, tmp_path, monkeypatch):
    monkeypatch.setenv("FEDMELD_THREADS", "2")
    paths = [tmp_path / f"{k}.npz" for k in range(8)]
    for k, path in enumerate(paths):
        np.savez(path, **{f"{layer}.weight": np.full(3_000_000, k + 1, "f4") for layer in "ab"})
    fm.aggregate(paths, strategy, output=tmp_path / "warm.safetensors")
    tracemalloc.start()
    fm.aggregate(paths, strategy, output=tmp_path / "out.safetensors", memory="60MB")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 60e6 < sum(path.stat().st_size for path in paths) / 3
