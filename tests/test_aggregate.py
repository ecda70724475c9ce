"""Small inputs with known answers, and the behaviour that every rule shares."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fedmeld as fm

NAN = float("nan")
LINE = [[0.0], [1.0], [6.0], [9.0], [13.0]]


@pytest.mark.parametrize(
    ("strategy", "models", "weights", "expected"),
    [
        ("mean", [[1.0, 2, 3], [1.5, 1.8, 2.9], [0.9, 2.1, 3.2]], [100, 200, 150], np.array([535, 875, 1360]) / 450),
        ("mean", [[1, 2], [2, 5]], None, [1.5, 3.5]),
        ("mean", [[1, 2], [2.5, 5]], None, [1.75, 3.5]),
        ("mean", [[1.0], [3.0]], [1e308, 1e308], [2]),
        ("mean", [[1.7e308], [1.7e308]], None, [1.7e308]),
        ("median", [[1.0, 2, 3], [1.1, 1.9, 3.1], [0.9, 2.1, 2.9], [100.0, -100, 50]], None, [1.05, 1.95, 3.05]),
        ("median", [[1.0], [2.0], [9.0]], [1, 1, 100], [2]),
        ("median(weighted=True)", [[1.0], [2.0], [9.0]], [1, 1, 100], [9]),
        ("median(weighted=True)", [[1.0], [2.0], [5.0], [9.0]], [1, 1, 0, 2], [5.5]),
        ("trimmed_mean(f=0.1)", [[1.0], [2.0], [3.0], [4.0], [1e9]], None, [3]),
        ("trimmed_mean(f=1, weighted=True)", [[0.0], [1.0], [5.0], [99.0]], [50, 1, 3, 50], [4]),
        ("krum(f=1)", LINE, None, [9]),
        ("multi_krum(f=1, m=2)", LINE, [1, 100, 1, 1, 1], [5]),
        ("multi_krum(f=1, m=2, weighted=True)", LINE, [1, 3, 1, 1, 1], [3]),
        ("geometric_median", [[0.0], [0.0], [0.0], [99.0], [100.0], [101.0], [102.0]], None, [99]),
    ],
)
def test_known_answers(strategy, models, weights, expected):
    merged = fm.aggregate(models, strategy, weights=weights)
    assert merged.dtype == np.float64
    assert_allclose(merged, expected, rtol=1e-9)


@pytest.mark.parametrize(
    ("dtype", "values", "weights", "expected"),
    [
        (np.float16, [2, 2], [40000, 40000], 2),
        (np.float16, [65504, 65504, 65504], None, 65504),
        (ml_dtypes.bfloat16, [1, 3], None, 2),
        (np.float32, [1e8, 1, -1e8], None, 1 / 3),
    ],
)
def test_narrow_dtypes_are_summed_wide(dtype, values, weights, expected):
    merged = fm.aggregate([np.array([value], dtype) for value in values], weights=weights)
    assert merged.dtype == dtype
    assert_allclose(merged.astype(float), [expected], rtol=1e-6)


def test_bfloat16_is_rounded_once():
    pair = [np.array([value], ml_dtypes.bfloat16) for value in (1, 1 + 2**-7)]
    above, below = (fm.aggregate(pair, weights=[1, 1 + nudge]) for nudge in (1e-9, -1e-9))
    assert (above, below) == (pair[1], pair[0])


def test_counters_keep_dtype_and_take_the_lower_median():
    models = [
        {"w": [w], "n": np.array(n), "mask": np.array([True, w > 2])} for w, n in ((1.0, 2**62 + 10), (3.0, 2**62 + 21))
    ]
    merged = fm.aggregate(models)
    assert (merged["w"], merged["n"], merged["n"].shape, merged["n"].dtype) == ([2], 2**62 + 10, (), np.int64)
    assert merged["mask"].tolist() == [True, False]


def test_tensors_pair_by_name():
    merged = fm.aggregate([{"a": [1.0], "b": [10.0]}, {"b": [10.0], "a": [1.0]}, {"b": [10.0], "a": [1.0]}], "median")
    assert list(merged.items()) == [("a", [1]), ("b", [10])]


@pytest.mark.parametrize(
    ("strategy", "models", "weights", "expected"),
    [
        ("median", [[1.0], [2.0], [3.0], [4.0], [NAN]], None, 2.5),
        ("krum(f=1)", [[NAN], [0.0], [5.0], [6.0], [20.0]], None, 5),
        ("multi_krum(f=1, m=5)", [[0.0], [5.0], [6.0], [21.0], [np.inf]], None, 8),
        ("mean", [[1.0], [-np.inf], [3.0]], None, 2),
        ("mean", [[1.0], [NAN], [3.0]], [1, 0, 1], 2),
        ("krum(f=1)", [[1e200], [0.0], [5.0], [6.0], [20.0]], None, 5),
    ],
)
def test_a_non_finite_model_is_left_out_with_a_warning(strategy, models, weights, expected):
    bad = next(str(k) for k, model in enumerate(models) if not abs(model[0]) < 1e100)
    with pytest.warns(fm.FedmeldWarning, match=f"Left out model '{bad}'") as caught:
        assert fm.aggregate(models, strategy, weights=weights) == [expected]
    assert caught[0].filename == __file__


def test_nan_in_a_buffer_leaves_the_whole_model_out():
    models = [{"w": [w], "bn.running_var": [v]} for w, v in ((1.0, 1.0), (3.0, 2.0), (50.0, NAN))]
    with pytest.warns(fm.FedmeldWarning, match="'rome': tensor 'bn.running_var'"):
        assert fm.aggregate(models, names=["oslo", "bern", "rome"]) == {"w": [2], "bn.running_var": [1.5]}


@pytest.mark.parametrize(
    ("models", "options", "message"),
    [
        ([[1e9], [1.0], [2.0]], {"strategy": "krum(f=1)"}, "at least 5 clients"),
        ([[1.0]] * 4, {"strategy": "krum"}, "at least 5 clients"),
        ([[1.0]] * 5, {"strategy": "multi_krum(f=1, m=6)"}, "at least 6 clients"),
        ([[NAN], [NAN], [1.0], [2.0], [3.0]], {"strategy": "krum(f=1)"}, "2 missing or rejected"),
        ([[1.0, 2.0, 3.0], [1.0]], {}, r"Model '1'.*shape \(1,\), not \(3,\)"),
        ([{"a": [1.0]}, {"b": [1.0]}], {}, "lacks tensor 'a' and has the unexpected tensor 'b'"),
        ([{"a": [1.0], "b": [1.0]}, {"a": [1.0], "b": [1]}], {}, "'b' is int64, not float64"),
        ([{"a": np.array(["text"])}], {}, "'a' holds text"),
        ([{"a": 1.0, "b": 1.0}, {"a": None, "b": 1.0}], {}, "Model '1'.*lacks tensor 'a'"),
        ([np.ones(2, complex)], {}, "complex128"),
        ([{}], {}, "no tensor"),
        ([[1.0], [3.0]], {"weights": [0, 0]}, "sum to zero"),
        ([[1.0], [3.0]], {"weights": [2, -1]}, "Model '1': its weight"),
        ([[1.0], [3.0]], {"weights": [2, NAN]}, "Model '1': its weight"),
        ([[1.0], [3.0]], {"weights": [1]}, "2 models but 1 weights"),
        ([[1.0], [3.0]], {"weights": {0: 1, 1: 3}}, "in the order of the models"),
        ([[1.0], [3.0]], {"names": ["a", "a"]}, "given twice"),
        ([[1.0]], {"weights": np.array(1)}, "in the order of the models"),
        ({"a.npy", "b.npy"}, {"weights": [1, 2]}, "list of models"),
        ([{"w": [1.0]}], {"buffers": [0.5]}, "matches no tensor"),
        ([iter([np.ones(2)])], {}, r"put list\(\) around it"),
        ([np.ma.array([1.0, 9.0], mask=[0, 1])], {}, "masked"),
        (np.ma.array([[1.0], [9.0]], mask=[[0], [1]]), {}, "Model '1'.*masked"),
        ([[1.0]], {"output": "a" * 300 + ".npz"}, "name too long"),
        ([[NAN], [NAN]], {}, "No update is left"),
        ([], {}, "no models"),
        ({"a": [1.0]}, {}, "list of models"),
        ([[1.0]], {"strategy": "clip(1)"}, "needs the base"),
        ([[1.0]], {"strategy": "adam"}, "needs the base"),
        ([[1.0]], {"strategy": "gate", "base": [0.0]}, "only in a Server"),
        ([[1.0]], {"strategy": "clip(1)", "base": [NAN]}, "The base model.*NaN"),
        ([[1.0]], {"base": [1.0, 2.0]}, "The base model.*shape"),
        ([np.float16([6e4])], {"strategy": "sgd(lr=2)", "base": np.float16([0])}, "would not be finite"),
        ([{"w": [1.0]}], {"buffers": ["ema*"]}, "matches no tensor"),
    ],
)
def test_bad_input_names_its_cause(models, options, message):
    with pytest.raises(fm.FedmeldError, match=message) as caught:
        fm.aggregate(models, **options)
    assert isinstance(caught.value, ValueError)


def test_a_median_of_two_warns():
    with pytest.warns(fm.FedmeldWarning, match="few_sites"):
        assert fm.aggregate([[1.0], [3.0]], "median") == [2]


@pytest.mark.parametrize("strategy", ["mean", "median", "krum"])
def test_inputs_are_not_written_to_or_shared(strategy, rng):
    models = [{"w": rng.random(9), "n": np.arange(3)} for _ in range(5)]
    before = [model["w"].copy() for model in models]
    merged = fm.aggregate(models, strategy)
    assert_array_equal([model["w"] for model in models], before)
    assert not any(np.shares_memory(merged[name], model[name]) for model in models for name in model)


def test_a_generator_may_reuse_its_item():
    def reusing():
        model = {"w": np.zeros(2)}
        for value in (1, 2, 9):
            model["w"][:] = value
            yield model

    assert_array_equal(fm.aggregate(reusing(), "median")["w"], [2, 2])


@pytest.mark.parametrize(
    ("dtypes", "expected"),
    [
        ("f8 f4 f4", "f4"),
        ("f4 bfloat16 bfloat16", "bfloat16"),
        ("f2 f4 f4", "f4"),
        ("f4 f8", "f8"),
        ("f2 bfloat16", "f4"),
        ("f2 f2 f4 f8 >f8", "f4"),
        ("f4 i8 i8", "i8"),
        ("i1 u2 u2", "u2"),
        ("i4 i8", "i8"),
    ],
)
def test_a_minority_neither_widens_nor_narrows_the_result(dtypes, expected):
    models = [{"x": np.array(2, dtype), "f4": np.float32([1]), "f8": np.float64([0.1])} for dtype in dtypes.split()]
    merged = fm.aggregate(models)
    assert [tensor.dtype for tensor in merged.values()] == [expected, "f4", "f8"]
    assert_allclose([float(tensor.sum()) for tensor in merged.values()], [2, 1, 0.1], rtol=1e-15)


@pytest.mark.parametrize(("strategy", "expected"), [("mean", 8), ("median", 5.5), ("krum(f=1)", 5)])
def test_values_beyond_the_majoritys_dtype_are_left_out(strategy, expected):
    models = [np.float32([1e30]), *(np.float16([value]) for value in (0, 5, 6, 21))]
    with pytest.warns(fm.FedmeldWarning, match="Left out model '0'.*float16 cannot hold"):
        merged = fm.aggregate(models, strategy)
    assert (merged.dtype, merged[0]) == (np.float16, expected)


def test_a_generator_may_refill_its_container_in_another_order():
    def refilling():
        model = {"a": [1.0], "b": [10.0]}
        yield model
        model["a"] = model.pop("a")
        yield model

    assert list(fm.aggregate(refilling()).items()) == [("a", [1]), ("b", [10])]


@pytest.mark.parametrize("buffers", [lambda: iter(["ema"]), lambda: np.array([1]), lambda: 1, lambda: "ema"])
def test_buffers_may_come_in_any_iterable(buffers):
    models = [{"w": [1.0], "ema": [1.0]}, {"ema": [1.0], "w": [1.0]}]
    assert fm.aggregate(models, "sgd(lr=3)", base={"w": [0.0], "ema": [0.0]}, buffers=buffers()) == {"w": 3, "ema": 1}


@pytest.mark.slow
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("strategy", ["mean", "median", "multi_krum", "arc, nnm, trimmed_mean", "bucketing, caf"])
def test_no_copy_of_the_cohort_is_made(strategy, order, rng, monkeypatch):
    monkeypatch.setenv("FEDMELD_THREADS", "2")
    shape = (1000, 1000)
    models = [np.asarray(rng.random(shape, np.float32), order=order) for _ in range(4)] * 16
    base = np.zeros(shape, np.float32)
    fm.aggregate(models, strategy, base=base)
    tracemalloc.start()
    fm.aggregate(models, strategy, base=base)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * base.nbytes + 64e6 < len(models) * base.nbytes / 3
