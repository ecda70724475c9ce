import logging
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fedmeld as fm
from fedmeld import Update

ARRIVALS = pytest.mark.parametrize("arrive", [list, iter])


@ARRIVALS
@pytest.mark.parametrize(
    ("strategy", "start", "rounds", "expected"),
    [
        ("mean, momentum(beta=0.9)", [0.0], [[([1.0], 1)], [([2.0], 1)]], [2.9]),
        ("mean, sgd(lr=1, decay=0.95)", [10.0], [[([10.0], 1)]] * 3, [10]),
        ("mean, adam(lr=0.1)", [0.0], [[([1.0], 1)]], [0.01 / 0.101]),
        ("private_mean(clip=1, noise_multiplier=0)", [0.0, 0.0], [[([30.0, 40.0], 1), ([0.0, 0.0], 1)]], [0.3, 0.4]),
        ("private_mean(clip=1, noise_multiplier=0)", [0.0], [[([1.0], 99), ([-1.0], 1)]], [0]),
        ("private_mean(clip=1, noise_multiplier=0)", [5.0], [[([1e38], 1), ([5.5], 1), ([np.nan], 1)]], [5.5]),
        ("quality({'1': 3, 'absent': 9}), mean", [0.0], [[([1.0], 1), ([5.0], 1)]], [4]),
        ("clip(2), mean", [1.0], [[([2.0], 1), ([101.0], 3)]], [2.75]),
        ("cap_weights(0.5)", [0.0], [[([1.0], 1), ([5.0], 3), ([10.0], 1e9)]], [7]),
        ("cap_weights(0.3)", [0.0], [[([1.0], 1), ([0.0], 90), ([0.0], 1e9), ([0.0], 1)]], [0.2]),
        ("cap_weights(0.1)", [0.0], [[([1.0], 1), ([5.0], 99)]], [3]),
    ],
)
def test_known_answers(strategy, start, rounds, expected, arrive):
    server = fm.Server(start, strategy)
    for updates in rounds:
        server.step(arrive([Update(model, weight) for model, weight in updates]))
    assert_allclose(server.model, expected, atol=1e-12)
    assert server.round == len(rounds)


def by_the_paper(name, deltas, lr=0.1):
    x = m = v = 0
    for t, delta in enumerate(deltas):
        rate = lr * 0.9**t * (1 + np.cos(np.pi * t / 8)) / 2
        if name in ("momentum", "nesterov"):
            v = 0.9 * v + delta
            x = x + rate * (v if name == "momentum" else 0.9 * v + delta)
            continue
        m = delta if name == "adagrad" else 0.9 * m + 0.1 * delta
        v = {"adagrad": v + delta**2, "yogi": v - 0.01 * delta**2 * np.sign(v - delta**2)}.get(
            name, 0.99 * v + 0.01 * delta**2
        )
        m_hat, v_hat = (m / (1 - 0.9 ** (t + 1)), v / (1 - 0.99 ** (t + 1))) if name == "corrected" else (m, v)
        x = x + rate * (delta if name == "sgd" else m_hat / (np.sqrt(v_hat) + 1e-3))
    return x


@ARRIVALS
@pytest.mark.parametrize("name", ["sgd", "momentum", "nesterov", "adam", "corrected", "yogi", "adagrad"])
def test_optimisers_follow_their_definitions(name, arrive, rng):
    opening = {"nesterov": "momentum(nesterov=True, ", "corrected": "adam(bias_correction=True, "}.get(name, f"{name}(")
    start, deltas = rng.standard_normal(140_001), rng.standard_normal((5, 140_001))
    server = fm.Server(start, f"{opening}lr=0.1, decay=0.9, cosine=8)")
    for delta in deltas:
        server.step(arrive([server.model + delta + 1, server.model + delta - 1]))
    assert_allclose(server.model, start + by_the_paper(name, deltas), atol=1e-10)


@ARRIVALS
@pytest.mark.parametrize("strategy", ["adam", "clip(50), adam"])
def test_buffers_and_counters_bypass_the_optimiser(strategy, arrive):
    def model(variance, count):
        return {"bn.weight": [1.0], "bn.running_var": np.float32([variance]), "n": count, "flags": [count > 4]}

    server = fm.Server(model(0.05, 0), strategy)
    server.step(arrive([Update(model(0.25, 3), 2), Update(model(0.5, 9), 1), Update(model(4, 5), 1)]))
    assert server.model == model(0.5 if "clip" in strategy else 1.25, 5)


@ARRIVALS
def test_bad_updates_are_rejected_and_the_round_goes_on(arrive, caplog):
    good = np.float32([1, 1])
    bad = {
        "shape": Update([9.0]), "NaN or infinity": Update([np.inf, 0]), "its weight must": Update(good, -1),
        "finite number": Update(good, "many"), "above the limit": Update(good, 1e300),
        "lacks tensor": Update({"w": good}),
        "cannot hold": Update([1e300, 0]), "text": Update(["a", "b"]), "cannot be opened": Update("absent.npz"),
    }  # fmt: skip
    updates = [Update(good, client="a"), Update([3, 3], client="b"), Update(good * 99, client="a")]
    server = fm.Server(np.float32([0, 0]))
    report = server.step(arrive(updates + [Update(u.model, u.weight, name) for name, u in bad.items()]))
    assert_array_equal(server.model, [2, 2])
    assert report.accepted == ["a", "b"]
    assert "repeated" in report.rejected.pop("a")
    assert report.rejected.keys() == bad.keys()
    assert all(cause in reason for cause, reason in report.rejected.items())
    assert [(record.levelno, "2 accepted, 10 rejected" in record.message) for record in caplog.records] == [
        (logging.WARNING, True)
    ]


@ARRIVALS
def test_the_report(arrive):
    updates = [
        Update([3.0, 4.0], 1, "oslo", {"loss": 1, "note": "x"}),
        Update([0.0, 1.0], 3, "bern", {"loss": np.float32(3), "auc": np.nan}),
    ]
    server = fm.Server([0.0, 0.0], validate=sum)
    report = server.step(arrive(updates))
    assert (report.round, report.f, report.metrics, report.score) == (1, 0, {"loss": 2.5}, 2.5)
    assert (report.norms, report.influence) == ({"oslo": 5, "bern": 1}, {"oslo": 0.25, "bern": 0.75})
    assert 0 < report.timings["merge"] < report.timings["total"]
    assert server.history[0]["influence"] == report.influence
    assert server.epsilon(1e-5) == np.inf


def test_influence_under_a_coordinate_rule(rng):
    models = np.hstack([rng.standard_normal((5, 50_000)), np.ones((5, 50_000))])
    models[0, :50_000] = 99
    influence = fm.Server(models[1], "trimmed_mean(f=1)").step(list(models)).influence
    assert_allclose(list(influence.values()), [0.1, 0.225, 0.225, 0.225, 0.225], atol=0.02)  # ties share alike


@ARRIVALS
@pytest.mark.parametrize(
    ("options", "models", "message"),
    [
        ({}, [], "No update is left"),
        ({}, [[np.nan]], "No update is left.*NaN"),
        ({"min_updates": 2}, [[1.0], [np.nan]], "min_updates is 2"),
        ({}, [[3e38]], "would not be finite"),
    ],
)
def test_a_failed_round_changes_nothing(options, models, message, arrive):
    server, twin = (fm.Server(np.float32([0]), "clip(1e38), adam", **options) for _ in range(2))
    for each in (server, twin):
        each.step([[1.0], [2.0]])
    with pytest.raises(fm.RoundError, match=message):
        server.step(arrive(models))
    for each in (server, twin):
        each.step([[1.0], [2.0]])
    assert (server.round, len(server.history), server.model) == (2, 2, twin.model)


def test_the_server_owns_its_model():
    initial = {"w": np.zeros(2)}
    server = fm.Server(initial)
    initial["w"] += 1
    server.model["w"] += 1
    assert_array_equal(server.model["w"], [0, 0])


@ARRIVALS
@pytest.mark.parametrize("strategy", ["sgd(lr=0.001)", "momentum(beta=0, lr=0.001)"])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_small_steps_add_up_in_the_master_copy(dtype, strategy, arrive):
    server = fm.Server({"half": np.ones(3, dtype), "single": np.ones(2, np.float32)}, strategy)
    for _ in range(125):
        server.step(arrive([{name: array + array.dtype.type(0.25) for name, array in server.model.items()}]))
    assert server.model["half"].dtype == dtype
    assert_allclose(np.concatenate([array.astype(float) for array in server.model.values()]), 1.03125, rtol=1e-5)


@pytest.mark.parametrize(("replies", "f"), [(9, 2), (7, 2), (6, None)])
def test_silence_within_f_cannot_stall_a_round(replies, f):
    server = fm.Server([0.0], "krum(f=2)")
    invited = server.select(range(9))
    updates = [Update([float(name)], client=name) for name in invited[:replies]]
    if f is None:
        with pytest.raises(fm.RoundError, match="3 missing"):
            server.step(updates)
    else:
        assert server.step(updates).f == f


def test_f_is_lowered_only_as_far_as_needed():
    server = fm.Server([0.0], "krum(f=2)")
    report = server.step(
        [Update([float(name)], client=name) for name in server.select(range(7))[:5]] + [Update([0.0], client="x")]
    )
    assert (report.f, report.rejected) == (1, {"x": "it was not invited"})


def closeness(model):
    return np.nan if model[0] == 7 else 0.9 - abs(model[0] - 1)


@ARRIVALS
def test_the_gate_works_with_two_sites(arrive):
    server = fm.Server([0.5], "gate", validate=closeness)
    report = server.step(
        arrive([Update([0.45], client="honest"), Update([5.0], client="bad"), Update([7.0], client="odd")])
    )
    assert (server.model, report.accepted) == (0.45, ["honest"])
    assert "below the global model's 0.4" in report.rejected["bad"]
    assert "not finite" in report.rejected["odd"]


def test_attention_suppresses_a_useless_model():
    report = fm.Server([0.0], "attention", validate=closeness).step([Update([1.0], 1), Update([0.6], 1000)])
    assert report.influence["1"] == pytest.approx(1 / (1 + np.exp(8)))


def test_missing_callables_are_named():
    with pytest.raises(fm.StrategyError, match="gate needs the callable validate="):
        fm.Server([0.0], "gate")


@ARRIVALS
def test_quality_fails_only_if_it_has_never_matched(arrive):
    server = fm.Server([0.0], fm.Quality({"oslo": 2}))
    with pytest.raises(fm.RoundError, match="match none of the clients: '8231'"):
        server.step(arrive([Update([1.0], client="8231")]))
    server.step(arrive([Update([1.0], client="oslo")]))
    assert server.step(arrive([Update([1.0], client="bern")])).round == 2


@pytest.mark.parametrize("start", [0.5, 200, None])
def test_adaptive_clipping_finds_the_quantile(start):
    server = fm.Server([0.0], fm.Clip(start, quantile=0.3))
    for _ in range(250):
        before = server.model
        server.step([before + length for length in range(1, 21)])
    assert 5.2 < (server.model - before)[0] < 6  # the mean of 1..20 clipped between 6 and 7


@pytest.mark.filterwarnings("ignore:With 60 clients")
@pytest.mark.parametrize(
    "strategy", ["mean", "clip(1), quality({'0': 2}), mean, adam", "private_mean(1, freeze_buffers=True), adam"]
)
def test_a_stream_takes_constant_memory(strategy, monkeypatch):
    monkeypatch.setenv("FEDMELD_THREADS", "2")

    def model(value):
        return {"w": np.full(3_000_000, value, np.float32), "bn.running_mean": np.full(20_000, value, np.float32)}

    server = fm.Server(model(0), strategy)
    server.step(model(k) for k in range(60))
    tracemalloc.start()
    server.step(model(k) for k in range(60))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * model(0)["w"].nbytes
