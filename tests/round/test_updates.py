"""An update in each of its forms, and the mistakes and false claims that the intake catches."""

import copy
import json
from collections import deque

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import fedmeld as fm
from fedmeld import Update
from fedmeld.models.containers import flatten
from fedmeld.round.intake import Intake
from fedmeld.round.run import run
from fedmeld.round.setting import Setting
from fedmeld.testing import CALLABLES

ARRIVALS = pytest.mark.parametrize("arrive", [list, iter])
FORMS = {
    "deltas": lambda k, model, delta, **claims: Update(delta=delta, **claims),
    "mixed": lambda k, model, delta, **claims: Update(model, **claims) if k % 2 else Update(delta=delta, **claims),
    "bytes": lambda k, model, delta, **claims: bytes(Update(model, **claims)),
    "bytes of deltas": lambda k, model, delta, **claims: bytearray(bytes(Update(delta=delta, **claims))),
}


@ARRIVALS
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "strategy",
    ["mean", "clip(1), mean, adam", "arc, nnm, median", "centered_clipping", "gate, fltrust", "scaffold", "fednova",
     "private_mean(1, 0, freeze_buffers=True), momentum"],
)  # fmt: skip
def test_every_form_of_an_update_gives_the_same_round(strategy, form, arrive, rng):
    start = {"w": rng.normal(size=(3, 4)), "b": np.ones(2), "bn.running_var": np.ones(2), "n": np.array(3)}
    servers = [fm.Server(start, strategy, **CALLABLES) for _ in range(2)]
    for round in range(2):
        base, plain, other = servers[0].model, [], []
        for k in range(5):
            delta = {name: np.array(k) if name == "n" else rng.uniform(0, 0.5, t.shape) for name, t in base.items()}
            model = {name: base[name] + delta[name] for name in base}
            claims = {"weight": k + 1, "client": f"site{k}", "metrics": {"loss": k}, "steps": 3 + k, "lr": 0.1}
            plain.append(Update(model, **claims))
            other.append(FORMS[form](k, model, delta, round=round, **claims))
        expected, found = servers[0].step(plain), servers[1].step(arrive(other))
        assert (found.accepted, found.metrics) == (expected.accepted, expected.metrics)
        assert found.norms == pytest.approx(expected.norms)
        for name, tensor in servers[0].model.items():
            assert_allclose(servers[1].model[name], tensor, atol=1e-12)


@ARRIVALS
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_deltas_too_small_for_the_models_dtype_add_up(dtype, arrive):
    server = fm.Server(np.ones(3, dtype))
    for _ in range(128):
        server.step(arrive([Update(delta=np.full(3, 2**-12, dtype))]))
    assert_array_equal(server.model.astype(float), 1 + 2**-5)


@ARRIVALS
def test_what_is_wrong_with_an_update_costs_only_that_update(arrive):
    server = fm.Server({"w": np.zeros(2)})
    server.step([{"w": np.ones(2)}])
    sound = bytes(Update({"w": np.full(2, 3.0)}, client="cut"))
    report = server.step(
        arrive([
            Update(delta={"w": np.ones(2)}, client="fine", round=1),
            Update(delta={"w": np.ones(2)}, client="late", round=0),
            Update(delta={"w": np.full(2, np.nan)}, client="nan"),
            Update(delta={"w": np.ones(3)}, client="shape"),
            bytes(Update({"w": np.ones(2)}, weight=float("nan"), client="weight")),
            sound[:-1], b"", sound.replace(b"places", b"plates"),
        ])
    )  # fmt: skip
    causes = {"late": "began from round 0", "nan": "NaN", "shape": "shape", "weight": "weight"}
    causes |= {f"bytes {k}": "damaged" for k in (5, 6, 7)}
    assert (server.model["w"].tolist(), report.rejected.keys()) == ([2, 2], causes.keys())
    assert all(cause in report.rejected[name] for name, cause in causes.items())


def test_bytes_hold_a_tied_tensor_once_and_little_else():
    shared = torch.randn(100, 100).bfloat16()
    content = bytes(Update({"embed": shared, "head": shared, "n": torch.tensor(2)}, 7, "oslo", {"loss": 0.5}, round=3))
    update = Update.from_bytes(content)
    assert (update.weight, update.client, update.metrics, update.round) == (7, "oslo", {"loss": 0.5}, 3)
    assert_array_equal(update.model["head"].astype("f4"), shared.float())
    assert len(content) < shared.nbytes + 600
    assert json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")]).keys() == {"__metadata__", "0", "1"}


def test_nameless_bytes_cannot_stop_a_round_of_invited_clients():
    server = fm.Server([0.0])
    server.invite(["oslo"])
    assert server.step([bytes(Update([9.0])), bytes(Update([1.0], client="oslo"))]).accepted == ["oslo"]


def test_a_model_and_a_delta_at_once_are_refused():
    with pytest.raises(fm.InvalidValueError, match="not both"):
        Update([1.0], delta=[1.0])


@ARRIVALS
@pytest.mark.parametrize("size", [1e-4, 0.1])
def test_a_delta_sent_as_a_model_is_rejected(size, arrive, rng):
    base = {"bias": np.zeros(5), "w": rng.normal(size=(30, 30))}
    delta = {name: rng.normal(0, size, tensor.shape) for name, tensor in base.items()}
    honest = {name: base[name] + delta[name] for name in base}
    shrunk = {name: tensor / 100 for name, tensor in base.items()}  # as under very strong weight decay
    report = fm.Server(base).step(arrive([honest, delta, shrunk]))
    assert (report.accepted, "Update(delta=" in report.rejected["1"]) == (["0", "2"], True)
    with pytest.raises(fm.ModelError, match="Model '1': it looks like a delta"):
        fm.aggregate([honest, delta], "clip(1)", base=base)


@ARRIVALS
def test_a_model_sent_as_a_delta_is_rejected(arrive, rng):
    base, delta = rng.normal(size=(2, 200))
    report = fm.Server(base).step(arrive([Update(delta=delta), Update(delta=base + delta / 10)]))
    assert (report.accepted, "whole model" in report.rejected["1"]) == (["0"], True)


def _updates(kind):
    return lambda models: fm.Server(copy.deepcopy(models[0])).step(kind(Update(model) for model in models))


@pytest.mark.parametrize(
    "merge",
    [fm.aggregate, _updates(list), _updates(deque), _updates(set), _updates(lambda u: dict(enumerate(u)).values())],
)
@pytest.mark.parametrize("one", [torch.nn.Linear(2, 2), {"w": np.ones(2)}, [np.ones(2), np.ones(3)]], ids=type)
def test_one_object_for_every_client_is_refused(one, merge):
    with pytest.raises(fm.ModelError, match="share all their memory"):
        merge([one] * 3)


def test_one_file_for_two_clients_is_refused(tmp_path):
    np.save(tmp_path / "upload.npy", np.ones(2))
    with pytest.raises(fm.ModelError, match="same file"):
        fm.Server(np.zeros(2)).step([Update(tmp_path / "upload.npy", client=name) for name in "ab"])


def test_some_clients_may_send_the_same_object():
    attack = {"w": np.full(2, 9.0)}
    assert fm.aggregate([attack, attack, {"w": np.zeros(2)}])["w"].tolist() == [6, 6]


@pytest.mark.parametrize(
    "strategy",
    ["momentum", "adam", "yogi", "adagrad", "sgd(decay=0.9)", "sgd(cosine=9)", "clip(1, 0.5)",
     "private_mean(1, quantile=0.5)"],
)  # fmt: skip
def test_a_step_that_needs_other_rounds_is_refused_in_one_merge(strategy):
    with pytest.raises(fm.StrategyError, match="Use a Server"):
        fm.aggregate([[1.0], [2.0]], strategy, base=[0.0])


@pytest.mark.filterwarnings("ignore::fedmeld.FedmeldWarning")
@pytest.mark.parametrize("honest", [2, 6])
@pytest.mark.parametrize(
    ("strategy", "claims"),
    [
        *((strategy, {"steps": steps}) for strategy in ("fednova", "scaffold") for steps in (1e-29, 1, 1e6, 1e29)),
        *(("scaffold", {"lr": lr}) for lr in (1e-29, 1e-6, 1e4, 1e29)),
        *(
            (strategy, {"weight": weight})
            for strategy in (
                "fednova", "trimmed_mean(f=1, weighted=True)", "median(weighted=True)", "cap_weights(0.15)",
                "cap_weights(0.34)", "cge(f=1, weighted=True)", "geometric_median(weighted=True)", "bucketing",
            )
            for weight in (0, 1e-320, 1e-30)
        ),
    ],
)  # fmt: skip
def test_no_claim_of_one_client_stalls_or_wrecks_a_round(strategy, claims, honest):
    usual, server = {"weight": 1000, "steps": 500, "lr": 0.01}, fm.Server(np.zeros(4), strategy)
    updates = [Update(np.full(4, 1 + k / 100), client=f"site{k}", **usual) for k in range(honest)]
    server.step([*updates, Update(np.ones(4), client="odd", **usual | claims)])
    assert_allclose(server.model, 1, atol=0.06)
    for control in (array for name, array in server.instructions("site0").arrays.items() if name == "scaffold.c"):
        assert_allclose(control, -0.2, atol=0.02)


def test_a_site_with_far_more_rows_may_take_far_more_steps():
    updates = [Update([1.0], rows, steps=rows // 10) for rows in (10, 20, 30, 100_000)]
    assert not fm.Server([0.0], "fednova").step(updates).rejected


def test_a_delta_that_would_overflow_once_scaled_is_rejected():
    updates = [Update([1 + k / 9], steps=90) for k in range(6)] + [Update([9e149], steps=1)]
    assert list(fm.Server([0.0], "fednova, krum(f=1)").step(updates).rejected) == ["6"]


def test_a_rule_that_picks_only_a_weightless_update_takes_it():
    picked = fm.aggregate([[0.0], [5.0], [6.0], [7.0], [20.0]], "multi_krum(1, 1, True)", weights=[1, 1, 0, 1, 1])
    assert picked == [6]


def test_a_step_gets_the_extras_that_it_declares():
    class _ByCount(fm.Filter):
        extras = {"count": fm.Extra(least=1, most=9)}  # noqa: RUF012
        defence = False

        def apply(self, cohort, context):
            return cohort.reweighted([context.extras[name]["count"] for name in cohort.names])

    server = fm.Server([0.0], _ByCount())
    updates = [Update([4.0], extras={"count": 3}), bytes(Update([8.0], extras={"count": 1}))]
    report = server.step([*updates, Update([0.0], extras={"count": 10}), Update([0.0])])
    assert (server.model, list(report.rejected)) == ([5], ["2", "3"])


def test_running_a_round_changes_nothing_that_it_is_given(rng):
    strategy, base = fm.Strategy("clip, centered_clipping, momentum"), [rng.normal(size=9)]
    states = [{"bound": np.array(1.0)}, {"v": np.ones(9)}, {"v": np.ones(9)}]
    setting = Setting(strategy, strategy.layout(flatten(base)), base, states=copy.deepcopy(states))
    admitted = Intake(setting).admit([[base[0] + rng.normal(size=9)] for _ in range(3)] + [[np.ones(2)]])
    first, second = run(setting, admitted), run(setting, admitted)
    np.testing.assert_equal(
        (first.tensors, first.states, first.rejected), (second.tensors, second.states, second.rejected)
    )
    np.testing.assert_equal(setting.states, states)


def test_quantised_weights_are_refused_unless_they_are_frozen():
    model = {"base.weight": np.ones((2, 2), np.int8), "base.weight_scale": np.ones(2), "head.weight": np.zeros(2)}
    with pytest.raises(fm.ModelError, match="quantised"):
        fm.Server(model)
    server = fm.Server(model, frozen="base")
    server.step([{"head.weight": np.full(2, value)} for value in (1.0, 3.0)])
    np.testing.assert_equal(server.model, model | {"head.weight": [2, 2]})
