"""Our strategies beside Flower's own: equal where it is right, and right where it is not."""

import inspect
from functools import partial

import numpy as np
import pytest
from federation import Classic, Messages, Node, aggregated, assert_close, initial, nan, nodes

SAME = [
    ("FedAvg", {}),
    ("FedAvgM", {}),
    ("FedAvgM", {"server_momentum": 0.9, "server_learning_rate": 0.7}),
    ("FedAvgM", {"server_learning_rate": 0.5}),
    ("FedYogi", {}),
    ("FedYogi", {"eta": 0.3, "beta_1": 0.5, "beta_2": 0.7, "tau": 0.01}),
    ("FedAdagrad", {}),
    ("FedAdam", {"beta_1": 0.0, "beta_2": 0.0}),  # where Flower's bias correction is 1
    ("FedProx", {"proximal_mu": 0.1}),
    ("FedMedian", {}),
    ("FedTrimmedAvg", {}),
    ("FedTrimmedAvg", {"beta": 0.3}),
]


def both(face, name, arguments, clients, rounds=4, model=None):
    kinds = getattr(face.ours, name), getattr(face.flowers, name)
    return [face.run(partial(kind, **arguments), model or initial(), clients(), rounds) for kind in kinds]


@pytest.mark.parametrize(("name", "arguments"), SAME)
def test_equal_over_several_rounds(face, name, arguments):
    ours, flowers = both(face, name, arguments, lambda: nodes(7))
    assert_close(ours.model, flowers.model)
    assert ours.losses == pytest.approx(flowers.losses)


def test_equal_in_float32(face):
    ours, flowers = both(face, "FedAvg", {}, nodes, model=initial(np.float32))
    assert_close(ours.model, flowers.model, 1e-6)
    assert [tensor.dtype for tensor in ours.model] == [np.float32] * 2


@pytest.mark.parametrize(
    ("face", "name", "arguments"),
    [
        (Classic, "Krum", {"num_malicious_clients": 2}),
        (Classic, "Krum", {"num_malicious_clients": 2, "num_clients_to_keep": 4}),
        (Messages, "Krum", {"num_malicious_nodes": 2}),
        (Messages, "MultiKrum", {"num_malicious_nodes": 2, "num_nodes_to_select": 4}),
    ],
)
def test_krum_is_equal_in_float64_with_equal_weights(face, name, arguments):
    ours, flowers = both(face, name, arguments, lambda: nodes(9, equal=True))
    assert_close(ours.model, flowers.model)


@pytest.mark.parametrize(("face", "name"), [(Classic, "MultiKrum"), (Classic, "Bulyan"), (Messages, "Bulyan")])
def test_only_a_chosen_zero_makes_a_robust_rule_the_mean(face, name):
    models, kind = [[np.full(2, value)] for value in (*np.linspace(1, 2, 8), 1e6)], getattr(face.ours, name)
    assert 1 < aggregated(face, kind(), models)[0][0] < 2
    zero = {"num_malicious_clients" if face is Classic else "num_malicious_nodes": 0}
    assert_close(aggregated(face, kind(**zero), models), np.mean(models, axis=0))


def test_classic_bulyan_is_equal(rng):
    kinds = Classic.ours.Bulyan(num_malicious_clients=2), Classic.flowers.Bulyan(num_malicious_clients=2, to_keep=0)
    for _ in range(4):  # in one order, since Krum's last picks are ties
        models = [[rng.normal(size=(4, 5))] for _ in range(11)]
        assert_close(*(aggregated(Classic, kind, models) for kind in kinds))


def test_plain_clients_get_the_same_config(face):
    ours, flowers = nodes(), nodes()
    for module, clients in ((face.ours, ours), (face.flowers, flowers)):
        face.run(partial(module.FedProx, proximal_mu=0.25), initial(), clients, 2)
    assert [config for config, _ in ours[0].got] == [config for config, _ in flowers[0].got]


def test_metrics_are_flowers_and_ours():
    def clients():
        return [Node(k, lambda model, _: model, k, metrics={"a": 0.5 * k, "list": [1.0, 2.0 * k]}) for k in (1, 2, 5)]

    ours, flowers = (outcome.training[1] for outcome in both(Messages, "FedAvg", {}, clients, 1))
    assert ours.pop("list") == pytest.approx(flowers.pop("list"))
    assert ours == pytest.approx(flowers | {"accepted": 3, "rejected": 0})


def test_every_argument_of_flowers_is_taken_with_its_default(face):
    for name in {name for name, _ in SAME} | {"Krum", "MultiKrum", "Bulyan"}:
        if kind := getattr(face.flowers, name, None):
            parameters = inspect.signature(kind).parameters.values()
            defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
            getattr(face.ours, name)(**defaults)
            ours = getattr(face.ours, name)()
            assert isinstance(ours, face.flowers.FedAvg)
            for argument, value in defaults.items():
                if isinstance(value, int | float | str):
                    assert getattr(ours, argument) == value, (name, argument)


def test_positional_arguments_keep_their_places():
    strategy = Messages.ours.MultiKrum(0.5, 0.25, 3, 4, 5, 1, 2, "rows")
    assert (strategy.fraction_evaluate, strategy.min_available_nodes, strategy.weighted_by_key) == (0.25, 5, "rows")
    assert repr(strategy) == "MultiKrum('multi_krum(f=1, m=2)')"


# Where Flower is no oracle. Each test gives the right value, and shows that Flower's is another.


def flowers_result(face, strategy, models, weights=None):
    """Its first tensor, or None if it raises."""
    try:
        with np.errstate(all="ignore"):
            return aggregated(face, strategy, models, weights)[0]
    except Exception:
        return None


def test_integer_tensors_keep_their_dtype_and_take_the_median(face):
    models = [[np.array(count), np.ones(2)] for count in (7, 8, 12)]
    counter = aggregated(face, face.ours.FedAvg(), models)[0]
    assert (counter, counter.dtype) == (8, np.int64)
    assert flowers_result(face, face.flowers.FedAvg(), models) != 8


def test_float16_survives_large_counts(face):
    models, weights = [[np.full(2, value, np.float16)] for value in (1, 3)], [100_000, 100_000]
    assert aggregated(face, face.ours.FedAvg(), models, weights)[0].tolist() == [2, 2]
    assert not np.isfinite(flowers_result(Classic, Classic.flowers.FedAvg(inplace=False), models, weights)).any()


@pytest.mark.parametrize("name", ["FedAvg", "FedMedian"])
def test_nan_is_left_out(face, name):
    ours, flowers = both(face, name, {}, lambda: [*nodes(), Node(1, nan)], 1)
    assert_close(ours.model, both(face, name, {}, nodes, 1)[1].model)
    assert np.isnan(flowers.model[0]).all()


def test_shapes_do_not_broadcast(face):
    models = [[np.zeros((2, 3))], [np.zeros((2, 3))], [np.ones(3)]]
    assert not aggregated(face, face.ours.FedAvg(), models)[0].any()
    assert flowers_result(face, face.flowers.FedAvg(), models).any()


def test_tensors_pair_by_name_in_any_order():
    models = [{"a": np.full(2, a), "b": np.full(2, b)} for a, b in [(0.0, 9.0), (0.1, 9.0), (0.3, 9.0), (4.0, 5.0)]]
    models[1] = dict(reversed(models[1].items()))
    chosen = [
        kind.Krum().aggregate_train(1, *Messages.replies(models, [1] * 4))[0]["a"].numpy()[0]
        for kind in (Messages.ours, Messages.flowers)
    ]
    assert chosen[0] == 0.1 != chosen[1]


@pytest.mark.parametrize("corrected", [False, True])
def test_adam_is_the_papers(face, corrected):
    def clients():
        return [Node(k, lambda model, _: [model[0] + 0.5]) for k in (1, 2)]

    x = m = v = 0.0
    for t in (1, 2, 3):
        m, v = 0.9 * m + 0.1 * 0.5, 0.99 * v + 0.01 * 0.25
        x += 0.1 * (m / (1 - 0.9**t * corrected)) / ((v / (1 - 0.99**t * corrected)) ** 0.5 + 1e-3)
    ours = face.run(partial(face.ours.FedAdam, tau=1e-3, bias_correction=corrected), [np.zeros(1)], clients(), 3)
    assert ours.model[0] == pytest.approx(x)
    assert face.run(partial(face.flowers.FedAdam, tau=1e-3), [np.zeros(1)], clients(), 3).model[0] != pytest.approx(x)


def batch_norm(weight, variance):
    return [np.array([weight]), np.zeros(2), np.full(2, variance), np.array(1)]


def test_an_optimiser_leaves_batch_norm_statistics_alone(face):
    def clients():
        return [Node(k, lambda *_: batch_norm(1.0, 0.01)) for k in (1, 2)]

    def variance(face, module):
        return face.run(partial(module.FedAvgM, server_momentum=0.9), batch_norm(0.0, 1.0), clients(), 2).model[2]

    assert variance(face, face.ours) == pytest.approx(0.01)
    assert (variance(Classic, Classic.flowers) < 0).all()  # the Message one of 1.25 raises on the counter


def test_batch_norm_statistics_do_not_decide_krum(face):
    models = [batch_norm(*pair) for pair in [(1.0, 370.0), (1.1, 380.0), (1.2, 420.0), (1.25, 430.0), (-5.0, 400.0)]]
    assert aggregated(face, face.ours.Krum(), models)[0] > 1
    assert flowers_result(face, face.flowers.Krum(), models) == -5


def test_multi_krum_ignores_reported_sizes(face):
    models, weights = [[np.array([value])] for value in (0.0, 1.0, 2.0, 30.0, 50.0)], [1, 1, 1000, 1, 1]
    name, keep = ("Krum", "num_clients_to_keep") if face is Classic else ("MultiKrum", "num_nodes_to_select")
    ours, flowers = (getattr(kind, name)(**{face.malicious: 1, keep: 3}) for kind in (face.ours, face.flowers))
    assert aggregated(face, ours, models, weights)[0] == pytest.approx(1)
    assert flowers_result(face, flowers, models, weights) > 1.9


def test_a_small_round_is_still_trimmed(face):
    models = [[np.array([value])] for value in (1.0, 2.0, 3.0, 1e6)]
    assert aggregated(face, face.ours.FedTrimmedAvg(), models)[0] == 2.5
    assert flowers_result(face, face.flowers.FedTrimmedAvg(), models) > 1e5


def test_krum_does_not_cancel_in_float32(rng):
    wrong = 0
    for _ in range(5):
        rows = (10 + 1e-3 * rng.normal(size=(7, 2000)) * rng.uniform(0.5, 2, (7, 1))).astype(np.float32)
        distances = ((rows[:, None].astype(float) - rows) ** 2).sum(2)
        best, models = rows[np.sort(distances)[:, :5].sum(1).argmin()], [[row] for row in rows]
        np.testing.assert_array_equal(aggregated(Messages, Messages.ours.Krum(num_malicious_nodes=1), models)[0], best)
        wrong += (flowers_result(Messages, Messages.flowers.Krum(num_malicious_nodes=1), models) != best).any()
    assert wrong


def test_message_bulyan_repeats_krum_as_the_classic_one_does(rng):
    models = [[rng.normal(size=3)] for _ in range(11)]
    right = aggregated(Classic, Classic.flowers.Bulyan(num_malicious_clients=2, to_keep=0), models)
    assert_close(aggregated(Messages, Messages.ours.Bulyan(num_malicious_nodes=2), models), right)
    assert not np.allclose(flowers_result(Messages, Messages.flowers.Bulyan(num_malicious_nodes=2), models), right[0])


def test_under_privacy_a_large_weight_buys_no_influence(face):
    def clients():
        return [Node(1, lambda model, _: [model[0] + 100], 10**6), Node(2, lambda model, _: [model[0] - 0.2], 1)]

    ours = face.run(partial(face.ours.DPFedAvg, 0.0, 1.0), [np.zeros(1)], clients(), 1)
    assert ours.model[0] == pytest.approx((1 - 0.2) / 2)

    def flowers(**arguments):
        return face.flowers.DifferentialPrivacyServerSideFixedClipping(face.flowers.FedAvg(**arguments), 0.0, 1.0, 2)

    assert face.run(flowers, [np.zeros(1)], clients(), 1).model[0] > 0.99


def test_an_adaptive_clip_grows_when_everyone_is_clipped(face):
    clients = [Node(k, lambda model, _: [model[0] + 100]) for k in (1, 2)]
    text = "private_mean(clip=1, noise_multiplier=0, quantile=0.5)"
    assert face.run(partial(face.ours.MeldStrategy, text), [np.zeros(1)], clients, 2).model[0] == pytest.approx(
        1 + np.exp(0.2 * 0.5)
    )
