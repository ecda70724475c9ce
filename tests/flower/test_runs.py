"""Whole runs in both interfaces: selection, names, bad rounds, privacy, resuming and subclasses."""

import json
import logging
import zlib
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
from federation import (
    OK,
    Classic,
    Grid,
    Messages,
    Node,
    Proxy,
    aggregated,
    assert_close,
    crash,
    initial,
    nan,
    nodes,
)  # fmt: skip
from flwr.app import ConfigRecord
from flwr.common import FitIns, FitRes
from flwr.server import SimpleClientManager

import fedmeld as fm

QUIET = "private_mean(clip=1, noise_multiplier=0.5)"


def meld(face, text="mean", **arguments):
    return partial(face.ours.MeldStrategy, text, **arguments)


def rounds_of(node):
    return [config.get("round", config.get("server-round")) for config, _ in node.got]


def constant(value):
    return lambda model, _: [np.full_like(tensor, value) for tensor in model]


def test_any_strategy_gives_what_server_gives(face):
    text, clients = "nnm(f=1), trimmed_mean(f=1), adam(lr=0.1)", nodes()
    server = fm.Server(initial(), text)
    for round in (1, 2, 3):
        server.step([fm.Update(node.train(server.model, round), node.weight, str(node.id)) for node in clients])
    assert_close(face.run(meld(face, text), initial(), clients, 3).model, server.model, 0)


def test_selection_follows_the_fraction_and_the_seed(face):
    def chosen(seed):
        face.run(meld(face, seed=seed, **{face.fraction: 0.3}), initial(), clients := nodes(10), 4)
        return [[node.id for node in clients if round in rounds_of(node)] for round in (1, 2, 3, 4)]

    assert list(map(len, chosen(0))) == [3] * 4
    assert chosen(0) == chosen(0) != chosen(1)
    assert len(set(map(tuple, chosen(0)))) > 1
    with pytest.raises(fm.StrategyError, match="sets the size"):
        face.ours.MeldStrategy("uniform(2)", **{face.fraction: 0.3})


@pytest.mark.parametrize(("text", "asked"), [("mean", 4), ("uniform(5)", 5)])
def test_a_client_manager_that_samples_in_its_own_way_yields_only_to_a_sampler(text, asked):
    class Barring(SimpleClientManager):
        def sample(self, num_clients, min_num_clients=None, criterion=None):
            return [proxy for cid, proxy in self.all().items() if cid != "104"][:num_clients]

    manager, strategy, model = Barring(), Classic.ours.MeldStrategy(text), Classic.model(initial())
    for node in nodes():
        manager.register(Proxy(node))
    pairs = strategy.configure_fit(1, model, manager)
    assert [proxy.cid for proxy, _ in pairs] == ["100", "101", "102", "103", "104"][:asked]
    results = [(proxy, FitRes(OK, Classic.model(initial()), 1, {})) for proxy, _ in pairs]
    assert strategy.aggregate_fit(1, results, [])[1] == {"accepted": asked, "rejected": 0}


@pytest.mark.parametrize("key", ["oslo", "7", "oslo@example.org"])
def test_quality_is_keyed_by_name_id_or_address(face, key):
    first = Node(zlib.crc32(key.encode()) if "@" in key else 7, constant(1), name="oslo")
    make = partial(face.ours.WeightedFedAvg, {key: 3.0})
    assert face.run(make, [np.zeros(1)], [first, Node(8, constant(0))], 2).model[0] == pytest.approx(0.75)


def test_scores_that_match_nobody_fail_and_list_the_names(face):
    with pytest.raises(fm.RoundError, match=r"'client_1'.*'site0', 'site1'"):
        face.run(partial(face.ours.WeightedFedAvg, {"client_1": 2}), initial(), nodes(named=True), 1)


def test_a_name_stays_with_the_first_to_claim_it_and_a_clash_drops_nothing(face, tmp_path):
    late = Node(1, lambda model, round: model if round > 1 else crash(model, round), name="oslo")
    clients = [late, Node(2, constant(1), name="oslo"), Node(3, constant(1), name="2")]
    face.run(meld(face, checkpoints=tmp_path), initial(), clients, 2)
    assert [record["accepted"] for record in fm.Server.load(tmp_path).history] == [["3", "oslo"], ["1", "3", "oslo"]]


def test_selective_asks_everyone_for_a_name_and_then_the_best(face):
    make = partial(face.ours.SelectiveFedAvg, {"site1": 5, "site3": 4, "site0": 0.1}, explore=0, **{face.fraction: 0.4})
    face.run(make, initial(), clients := nodes(named=True), 3)
    assert list(map(rounds_of, clients)) == [[1], [1, 2, 3], [1], [1, 2, 3], [1]]


def test_bad_clients_are_left_out_with_the_cause(face, caplog, tmp_path):
    bad = [Node(1, nan), Node(2, lambda *_: [b"junk", b"junk"]), Node(3, crash), Node(4, constant(9), weight=-1)]
    outcome = face.run(meld(face, checkpoints=tmp_path), initial(), nodes() + bad, 2)
    assert_close(outcome.model, face.run(meld(face), initial(), nodes(), 2).model, 0)
    assert (outcome.training[2]["accepted"], outcome.training[2]["rejected"]) == (5, 4)
    rejected = fm.Server.load(tmp_path).history[-1]["rejected"]
    for node, cause in {"1": "NaN", "2": "not in .npy", "3": "out of memory", "4": "weight"}.items():
        assert cause in rejected[node]
    assert "holds NaN" in caplog.text
    assert face is Messages or json.loads(outcome.training[2]["rejections"]) == rejected


@pytest.mark.parametrize(
    ("text", "clients", "arguments", "cause"),
    [
        ("mean", lambda: [Node(k, nan) for k in (1, 2)], {}, "holds NaN"),
        ("mean", lambda: [Node(k, crash) for k in (1, 2)], {}, "out of memory"),
        ("mean", lambda: [Node(k, constant(1), weight=0) for k in (1, 2)], {}, "sum to zero"),
        ("mean", lambda: [*nodes(), Node(1, crash)], {"accept_failures": False}, "accept_failures.*out of memory"),
        ("krum(f=2)", nodes, {}, "needs at least 7 clients"),
        ("scaffold", nodes, {}, "scaffold needs its local steps.*Site"),
        ("fednova", nodes, {}, "fedmeld.flower.client.Site"),
        (QUIET, lambda: [Node(k, nan) for k in (1, 2, 3)], {}, "holds NaN"),
    ],
)
def test_three_empty_rounds_stop_the_run(face, text, clients, arguments, cause):
    with pytest.raises(fm.RoundError, match=f"3 rounds in a row.*{cause}"):
        face.run(meld(face, text, **arguments), initial(), federation := clients(), 10)
    assert rounds_of(federation[0]) == [1, 2, 3]


def test_empty_rounds_between_good_ones_change_nothing(face, tmp_path, caplog):
    clients = [Node(k, lambda model, round: [model[0] + (1 if round % 3 == 0 else np.nan)]) for k in (1, 2)]
    assert face.run(meld(face, checkpoints=tmp_path, keep=1), [np.zeros(1)], clients, 6).model[0] == 2
    assert ["skipped" in record for record in fm.Server.load(tmp_path).history] == [True, True, False] * 2
    assert [path.name for path in tmp_path.glob("round-*")] == ["round-000006"]
    assert "Round 4 accepted nothing" in caplog.text


def test_a_short_run_does_not_pass_off_an_untrained_model(face, tmp_path, caplog):
    make, judged = partial(face.ours.FedAvgWithModelSaving, tmp_path), []
    with pytest.raises(fm.RoundError, match="untrained") if face is Messages else nullcontext():
        outcome = face.run(make, initial(), [Node(k, nan) for k in (1, 2)], 2, lambda r, _: judged.append(r) or 0.0)
        assert not outcome.losses
    assert judged == [0]
    assert "still untrained" in [record for record in caplog.records if record.levelname == "ERROR"][-1].getMessage()
    assert [path.name for path in tmp_path.glob("*.safetensors")] == ["parameters_round_0.safetensors"]


def test_a_run_that_only_evaluates_goes_on():
    assert len(Messages.run(meld(Messages, fraction_train=0.0), initial(), nodes(), 5).losses) == 5
    # The classic FedAvg asks its minimum of clients to train even so.
    assert list(
        Classic.run(meld(Classic, fraction_fit=0.0), initial(), [Node(k, crash) for k in (1, 2)], 1).losses
    ) == [1]


def test_an_empty_initial_model_is_taken_from_the_first_round(tmp_path):
    clients = [Node(k, lambda model, _, k=k: [model[0] + 1] if model else [np.full(2, float(k))]) for k in (1, 3)]
    assert Classic.run(meld(Classic, checkpoints=tmp_path), [], clients, 2).model[0].tolist() == [3, 3]
    assert fm.Server.load(tmp_path, 1).model[0].tolist() == [2, 2]


def test_a_bare_call_of_a_strategy_that_needs_the_base_says_so(face):
    with pytest.raises(fm.StrategyError, match="adam needs the global model"):
        aggregated(face, face.ours.FedAdam(), [initial(), initial()])


def test_evaluations_are_averaged_and_recorded(face, tmp_path):
    clients = [Node(1, constant(1), 1, loss=1.0), Node(2, constant(1), 3, loss=3.0), Node(3, nan, 0, loss=np.nan)]
    assert face.run(meld(face, checkpoints=tmp_path), initial(), clients, 1).losses == {1: 2.5}
    assert fm.Server.load(tmp_path).history[0]["evaluation"] == {"loss": 2.5}

    make = meld(face, checkpoints=tmp_path, keep=fm.Keep(1, lowest="loss"))
    face.run(make, initial(), clients, 4, evaluate=lambda round, _: abs(round - 2.0))
    assert [record["evaluation"]["loss"] for record in fm.Server.load(tmp_path).history] == [1, 0, 1, 2]
    assert sorted(path.name for path in tmp_path.glob("round-*")) == ["round-000002", "round-000004"]


def test_the_users_function_sees_only_accepted_clients_and_cannot_end_the_run(caplog):
    def mean_of_a(pairs):
        return {"mine": sum(metrics["a"] for _, metrics in pairs)}

    clients = [Node(1, constant(1), metrics={"a": 1}), Node(2, nan, metrics={"a": 100})]
    make = meld(Classic, fit_metrics_aggregation_fn=mean_of_a)
    assert Classic.run(make, initial(), clients, 1).training[1]["mine"] == 1
    assert Classic.run(make, initial(), [clients[0], Node(3, constant(1), metrics={"a": "x"})], 1).training[1]["a"] == 1
    assert "TypeError" in caplog.text


@pytest.mark.parametrize(
    "text", ["median", "krum", "clip(1)", "quality({'1': 2})", QUIET, "fednova", "cap_weights(0.5)"]
)
def test_what_secure_aggregation_would_disable_is_refused(text):
    mean = Classic.model(initial())
    strategy = Classic.ours.MeldStrategy(text, initial_parameters=mean)
    with pytest.raises(fm.StrategyError, match=r"SecAgg\+"):
        strategy.aggregate_fit(1, [(Proxy(node), FitRes(OK, mean, 1, {})) for node in nodes()], [])


def test_a_mean_and_an_optimiser_work_under_secure_aggregation():
    mean = Classic.model([np.full(2, 4.0), np.array(6.9998)])  # quantised, and all in floats
    strategy = Classic.ours.FedAvgM(
        server_learning_rate=0.5, initial_parameters=Classic.model([np.zeros(2), np.array(0)])
    )
    result, _ = strategy.aggregate_fit(1, [(Proxy(node), FitRes(OK, mean, 1, {})) for node in nodes()], [])
    assert_close(Classic.arrays(result), [np.full(2, 2.0), 7])


# Privacy


def test_a_private_run_reports_epsilon_and_nothing_of_its_clients(face, tmp_path, caplog):
    caplog.set_level(logging.INFO, "flwr")
    clients = [*nodes(9, first_id=7770, named=True), Node(7779, nan, metrics={"secret": 1.5})]
    clients[0].metrics = {"secret": 1.5}
    private = type("Private", (face.ours.AdvancedCheckpointing,), {"_steps": lambda _: "private_mean(clip=1)"})
    outcome = face.run(partial(private, tmp_path), initial(), clients, 2)
    assert outcome.training[1] == {"epsilon": pytest.approx(4.377, abs=2e-3)}
    assert not outcome.losses
    assert "ε = 4.377" in caplog.text
    written = caplog.text + "".join(path.read_text() for path in tmp_path.rglob("*.json*"))
    assert not any(word in written for word in ("site", "secret", "NaN", '"7770"', "'7779'", "rejected"))


def test_release_metrics_lets_them_out(face):
    outcome = face.run(partial(face.ours.DPFedAvg, 0.5, 1.0, release_metrics=True), initial(), nodes(equal=True), 1)
    assert outcome.losses == {1: pytest.approx(3)}


@pytest.mark.filterwarnings("ignore::fedmeld.errors.FedmeldWarning")
def test_a_secret_draw_amplifies_is_not_logged_and_is_released_even_if_empty(face, tmp_path, caplog):
    caplog.set_level(logging.INFO, "flwr")
    text = "poisson(1e-9), private_mean(clip=1e-9)"
    clients = [Node(k, constant(1e9), name=f"site{k}") for k in (1, 2)]
    face.run(meld(face, text, checkpoints=tmp_path), initial(), clients, 4)
    models = [next(iter(flat(fm.Server.load(tmp_path, round).model))) for round in range(5)]
    assert len({model.tobytes() for model in models}) == 5
    assert fm.Server.load(tmp_path).epsilon() < 0.01
    assert "sampled" not in caplog.text
    assert "aggregate_fit: received" not in caplog.text


@pytest.mark.filterwarnings("ignore::fedmeld.errors.FedmeldWarning")
def test_the_clients_of_a_secret_draw_count_against_the_expected_number(face):
    clients = [Node(k, lambda model, _: [model[0] + 1], name=f"site{k}") for k in range(1, 41)]
    outcome = face.run(meld(face, "poisson(0.5), private_mean(clip=9, noise_multiplier=0)"), [np.zeros(1)], clients, 3)
    assert outcome.model[0] == pytest.approx(sum(len(node.got) for node in clients) / 20)


def test_unsafe_privacy_settings_are_refused(face):
    with pytest.raises(fm.StrategyError, match="clip_norm"):
        face.ours.DPFedAvg()
    with pytest.raises(fm.StrategyError, match="accept_failures"):
        face.ours.DPFedAvg(clip_norm=1, accept_failures=False)
    assert face.ours.DPFedAvg(clip_norm=1).noise_multiplier == 1


# Resuming


def test_a_resumed_run_equals_an_unbroken_one(face, tmp_path):
    text, judged = "uniform(3), mean, adam(lr=0.1, decay=0.9)", []
    make = meld(face, text, checkpoints=tmp_path, resume=True)
    unbroken = face.run(meld(face, text), initial(), nodes(named=True), 5)
    face.run(make, initial(), nodes(named=True), 3)
    resumed = face.run(make, initial(), clients := nodes(named=True), 5, lambda r, _: judged.append(r) or 0.0)
    assert_close(resumed.model, unbroken.model, 0)
    assert {round for node in clients for round in rounds_of(node)} == set(resumed.training) == {4, 5}
    assert (judged, list(resumed.losses)) == ([3, 4, 5], [4, 5])

    for total in (5, 2):  # nothing is left to do
        assert_close(face.run(make, initial(), clients := nodes(), total).model, unbroken.model, 0)
        assert not any(node.got for node in clients)


def test_a_classic_run_resumes_without_an_initial_model(tmp_path):
    make = meld(Classic, checkpoints=tmp_path, resume=True)
    Classic.run(make, initial(), nodes(), 2)
    resumed = Classic.run(lambda initial_parameters, **rest: make(**rest), [], nodes(), 3)
    assert_close(resumed.model, Classic.run(meld(Classic), initial(), nodes(), 3).model, 0)


def test_rounds_that_failed_at_the_end_are_tried_again(face, tmp_path):
    make = meld(face, checkpoints=tmp_path, resume=True)
    with pytest.raises(fm.RoundError):
        face.run(make, initial(), [Node(k, lambda m, r: m if r == 1 else nan(m, r)) for k in (1, 2)], 4)
    face.run(make, initial(), clients := nodes(), 4)
    assert rounds_of(clients[0]) == [2, 3, 4]


@pytest.mark.parametrize(
    ("text", "model", "arguments", "difference"),
    [
        ("median", initial(), {}, "strategy is 'mean', not 'median'"),
        ("mean", [np.ones((3, 3)), np.ones(4)], {}, r"'0' has shape \(3, 3\), not \(2, 3\)"),
        ("mean", initial()[:1], {}, "lacks tensor '1'"),
        ("mean", initial(np.float32), {}, "float64, not float32"),
        ("mean", initial(), {"seed": 1}, "seed is 0, not 1"),
        ("mean", initial(), {"buffers": [1]}, "role of '1' is not 'statistic'"),
    ],
)
def test_resuming_another_run_names_the_difference(face, tmp_path, text, model, arguments, difference):
    face.run(meld(face, checkpoints=tmp_path), initial(), nodes(), 1)
    with pytest.raises(fm.CheckpointError, match=difference):
        face.run(meld(face, text, checkpoints=tmp_path, resume=True, **arguments), model, nodes(), 2)
    assert fm.Server.load(tmp_path).round == 1


def test_without_resume_the_old_run_is_kept(face, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    first = face.run(meld(face, checkpoints=tmp_path), initial(), nodes(), 3)
    face.run(meld(face, "median", checkpoints=tmp_path), initial(), nodes(), 1)
    (previous,) = tmp_path.glob("previous-*")
    assert_close(list(flat(fm.Server.load(previous).model)), first.model, 0)
    assert (len(fm.Server.load(previous).history), fm.Server.load(tmp_path).round) == (3, 1)
    assert (tmp_path / "notes.txt").exists()


def test_a_second_start_continues_from_the_result_and_is_a_new_run_from_anything_else(tmp_path):
    strategy = Messages.ours.MeldStrategy(checkpoints=tmp_path)
    result = strategy.start(Grid(nodes()), Messages.model(initial()), 2)
    strategy.start(Grid(nodes()), result.arrays, 1)
    assert strategy.meld_server.round == 3
    strategy.start(Grid(nodes()), Messages.model(initial()), 1)
    assert [fm.Server.load(folder).round for folder in (tmp_path, *tmp_path.glob("previous-*"))] == [1, 3]


# Subclasses


def flat(model):
    return model.values() if isinstance(model, dict) else model


def assert_checkpoints_hold_what_was_sent(folder, node, final, tolerance=0):
    for round, model in enumerate([*(model for _, model in node.got), final]):
        assert_close(list(flat(fm.Server.load(folder, round).model)), model, tolerance)
    assert not list(folder.glob("replaced-*"))


def overriding(face, kind, method, function):
    """A subclass whose method is `function(inherited, *arguments)`."""
    name = getattr(face, method)
    return type("Mine", (kind,), {name: lambda self, *given: function(partial(getattr(kind, name), self), *given)})


def test_a_subclass_that_post_processes(face, tmp_path):
    def halve(inherited, *given):
        model, metrics = inherited(*given)
        return face.model([tensor / 2 for tensor in face.arrays(model)]), metrics

    kind = overriding(face, face.ours.FedYogi, "aggregate", halve)
    outcome = face.run(partial(kind, checkpoints=tmp_path), initial(), clients := nodes(), 3)
    assert_checkpoints_hold_what_was_sent(tmp_path, clients[0], outcome.model)
    if face is Messages:  # the classic one steps from a copy of its own, and so undoes the subclass's work
        flowers = overriding(face, face.flowers.FedYogi, "aggregate", halve)
        assert_close(outcome.model, face.run(flowers, initial(), nodes(), 3).model)
    resumed = face.run(partial(kind, checkpoints=tmp_path, resume=True), initial(), nodes(), 4)
    assert_close(resumed.model, face.run(kind, initial(), nodes(), 4).model, 0)


def test_a_model_that_a_subclass_never_finished_is_not_saved_but_its_privacy_is_charged(face, tmp_path):
    def fail(inherited, *given):
        inherited(*given)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        face.run(
            partial(overriding(face, face.ours.MeldStrategy, "aggregate", fail), QUIET, checkpoints=tmp_path),
            initial(),
            nodes(),
            1,
        )
    server = fm.Server.load(tmp_path)
    assert (server.round, server.epsilon() > 0) == (0, True)


def test_a_subclass_that_replaces_the_aggregation(face, tmp_path):
    def replaced(inherited, round, *given):
        return face.model([np.full(2, float(round)), np.array(round + 0.25)]), None if face is Messages else {}

    kind, start = overriding(face, face.ours.MeldStrategy, "aggregate", replaced), [np.zeros(2), np.array(0)]
    outcome = face.run(partial(kind, checkpoints=tmp_path), start, clients := nodes(), 3)
    assert_close(outcome.model, [np.full(2, 3.0), 3], 0)
    assert_checkpoints_hold_what_was_sent(tmp_path, clients[0], outcome.model)
    face.run(partial(kind, QUIET, checkpoints=tmp_path), start, nodes(), 1)
    assert fm.Server.load(tmp_path).epsilon() == np.inf


def test_a_subclass_cannot_corrupt_the_model(face):
    kind = overriding(face, face.ours.FedAvg, "aggregate", lambda *_: (face.model(nan(initial(), 0)), {}))
    with pytest.raises(fm.RoundError, match=r"3 rounds.*new global model.*NaN"):
        face.run(kind, initial(), clients := nodes(), 5)
    assert_close(clients[0].got[-1][1], initial(), 0)


def test_a_subclass_that_narrows_the_selection(face):
    kind = overriding(face, face.ours.FedAvg, "configure", lambda inherited, *given: list(inherited(*given))[:2])
    outcome = face.run(kind, initial(), nodes(), 2)
    assert outcome.training[2] == {"accepted": 2, "rejected": 0}
    assert_close(outcome.model, face.run(face.ours.FedAvg, initial(), nodes(2), 2).model, 0)


def test_a_subclass_that_configures_without_super(tmp_path):
    class Mine(Classic.ours.FedYogi):
        def configure_fit(self, server_round, parameters, client_manager):
            return [(proxy, FitIns(parameters, {"round": server_round})) for proxy in client_manager.sample(5)]

    Classic.run(partial(Mine, checkpoints=tmp_path), initial(), nodes(), 2)
    outcome = Classic.run(partial(Mine, checkpoints=tmp_path, resume=True), initial(), nodes(), 4)
    assert_close(outcome.model, Classic.run(Classic.flowers.FedYogi, initial(), nodes(), 4).model)


def test_a_subclass_that_changes_a_setting_between_rounds(face):
    def slowing(module):
        class Mine(module.FedAdagrad):
            def aggregate_evaluate(self, *given):
                self.eta /= 2
                return super().aggregate_evaluate(*given)

        return face.run(Mine, initial(), nodes(), 3).model

    assert_close(slowing(face.ours), slowing(face.flowers))


def test_evaluating_another_model_does_not_make_it_the_global_one(tmp_path):
    made = []

    class Mine(Classic.ours.FedAvg):
        def aggregate_fit(self, server_round, results, failures):
            made.append(self)
            best = min(results, key=lambda pair: self.evaluate(server_round, pair[1].parameters)[0])
            return super().aggregate_fit(server_round, [best], failures)

    outcome = Classic.run(
        partial(Mine, checkpoints=tmp_path), initial(), clients := nodes(), 3, lambda _, m: m[0].sum()
    )
    for round in (0, 3, 99):
        assert made[0].evaluate(round, Classic.model(initial()))[0] == initial()[0].sum()
    assert made[0].meld_server.round == fm.Server.load(tmp_path).round == 3
    assert_checkpoints_hold_what_was_sent(tmp_path, clients[0], outcome.model)


def test_a_subclass_with_a_loop_of_its_own(tmp_path):
    class Mine(Messages.ours.FedYogi):
        def start(self, grid, arrays, rounds):
            for round in range(1, rounds + 1):
                replies = grid.send_and_receive(self.configure_train(round, arrays, ConfigRecord(), grid))
                arrays = self.aggregate_train(round, replies)[0] or arrays
            return Messages.arrays(arrays)

    for rounds in (2, 4, 4):
        model = Mine(checkpoints=tmp_path, resume=True).start(Grid(nodes()), Messages.model(initial()), rounds)
        assert_close(model, Messages.run(Messages.flowers.FedYogi, initial(), nodes(), rounds).model)


def test_a_wrapper_of_flowers_that_adds_noise_afterwards(face, tmp_path):
    def make(**arguments):
        inner = face.ours.FedAvg(checkpoints=tmp_path, **arguments)
        return face.flowers.DifferentialPrivacyServerSideFixedClipping(inner, 1.0, 1.0, 5)

    outcome = face.run(make, initial(), clients := nodes(), 3)
    assert_checkpoints_hold_what_was_sent(tmp_path, clients[0], outcome.model)


def test_the_log_names_a_suspect_once(face, caplog):
    face.run(meld(face), initial(), [*nodes(), Node(1, nan)], 5)
    [line] = [record for record in caplog.records if record.getMessage().startswith("suspect")]
    assert line.name == "flwr.fedmeld"
    assert line.getMessage().startswith("suspect '1': since round 1, its updates are rejected")
