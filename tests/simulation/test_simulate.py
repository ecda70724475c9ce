"""Whole simulated runs: learning, trouble, resuming and the command."""

import json
import sys
import tracemalloc

import numpy as np
import pytest
from sklearn import metrics as reference

import fedmeld as fm
from fedmeld.simulation import metrics
from fedmeld.simulation.running import Interrupted


def test_the_documented_call():
    run = fm.simulate(
        data="digits", clients=20, partition="dirichlet(alpha=0.3)", model="mlp(hidden=[64])",
        strategy="fedprox(mu=0.01), median", attack="alie", attackers=4, rounds=50, epochs=1, batch_size=10, lr=0.05,
        seed=0,
    )  # fmt: skip
    assert [record["round"] for record in run.history] == list(range(1, 51))
    assert run.accuracy == run.history[-1]["accuracy"] > 0.8
    assert len(run.attackers) == 4
    assert run.final["clients_worst"] < run.final["clients_mean"]


@pytest.mark.parametrize("classes", [2, 5])
def test_metrics_equal_scikit_learns(classes, rng):
    labels = rng.integers(classes, size=300)
    outputs = metrics.log_probabilities((rng.normal(size=(300, classes)) + np.eye(classes)[labels]).round())
    said, chances = outputs.argmax(axis=1), np.exp(outputs[:, 1] if classes == 2 else outputs)
    assert metrics.accuracy(labels, outputs) == pytest.approx(reference.accuracy_score(labels, said))
    assert metrics.balanced_accuracy(labels, outputs) == pytest.approx(reference.balanced_accuracy_score(labels, said))
    assert metrics.f1(labels, outputs) == pytest.approx(reference.f1_score(labels, said, average="macro"))
    expected = reference.roc_auc_score(labels, chances, multi_class="ovr")
    assert metrics.auroc(labels, outputs) == pytest.approx(expected, abs=1e-3)


def test_a_callable_metric_gets_what_scikit_learns_expect():
    def score(data, metric):
        return fm.simulate(data, rounds=2, clients=2, metric=metric).score

    assert score("breast_cancer", reference.roc_auc_score) == pytest.approx(score("breast_cancer", "AUROC"))
    assert score("breast_cancer", reference.accuracy_score) == score("breast_cancer", "accuracy")
    assert score("diabetes", reference.root_mean_squared_error) == pytest.approx(score("diabetes", None))
    assert 45 < score("diabetes", None) < 70


@pytest.mark.slow
@pytest.mark.parametrize("method", ["personal(1)", "fine_tune", "ditto", "per_fedavg"])
def test_personal_models_beat_the_global_one_on_two_labels_a_client(method):
    settings = {"data": "fashion-mnist", "partition": "labels(2)", "rounds": 15, "local_steps": 20, "eval_every": 15}
    plain, run = fm.simulate(**settings), fm.simulate(**settings, strategy=method)
    assert run.final["personal_mean"] > max(run.final["clients_mean"], plain.final["clients_mean"]) + 0.05


@pytest.mark.parametrize("strategy", ["gate, mean", "attention, mean", "few_sites"])
def test_the_server_holds_rows_for_steps_that_need_them(strategy):
    assert fm.simulate(clients=3, strategy=strategy, attack="gaussian", rounds=15, lr=0.1).accuracy > 0.85


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"data": "diabetes", "lr": 50}, "too high a rate"),
        ({"attack": "scale(1e20)"}, "the attack scale"),
        ({"data": (np.arange(200.0) * 1e3, np.arange(200) / 7), "model": "linear"}, "features as large as"),
    ],
)
def test_a_diverged_run_names_the_likely_cause(settings, cause):
    with pytest.warns(fm.FedmeldWarning, match=f"diverged.*{cause}"):
        assert fm.simulate(**settings, rounds=8).diverged


def test_thin_rounds_are_skipped_and_a_hopeless_strategy_is_an_error():
    history = fm.simulate(strategy="poisson(0.05)", rounds=12).history
    assert len(history) == 12
    assert 0 < sum("skipped" in record for record in history) < 12
    with pytest.raises(fm.RoundError, match="needs at least 23 clients"):
        fm.simulate(strategy="krum(f=10)")


@pytest.mark.filterwarnings("ignore:With .* clients a round")
def test_a_private_run_repeats_and_ends_with_its_budget():
    with pytest.warns(fm.FedmeldWarning, match="stopped after round 3"):
        first, second = (fm.simulate(strategy="private_mean(0.1, epsilon=8, rounds=3)", rounds=9) for _ in range(2))
    assert first.final == second.final
    assert (first.server.epsilon(), first.final["would_be_site_epsilon"]) == (np.inf, pytest.approx(8, rel=0.01))


def without_times(run):
    return [{key: value for key, value in record.items() if key not in ("time", "seconds")} for record in run.history]


@pytest.mark.parametrize("stored", [True, False])
@pytest.mark.parametrize("moment", ["before", "after"])
@pytest.mark.parametrize("strategy", ["scaffold, personal(1), ditto, mean, adam", "client_momentum, robust"])
def test_ctrl_c_and_resuming_give_the_same_bits(strategy, moment, stored, tmp_path, monkeypatch):
    settings = {"strategy": strategy, "rounds": 7, "sample": 12, "dropouts": 0.1, "stragglers": 0.3, "eval_every": 2}
    whole, step = fm.simulate(**settings), fm.Server.step

    def interrupted_step(server, updates):
        if server.round < 3 or moment == "after":
            step(server, updates)
        if server.round == 3 + (moment == "after"):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(fm.Server, "step", interrupted_step)
        with pytest.raises(Interrupted) as caught:
            fm.simulate(**settings, checkpoints=tmp_path if stored else None)
    folder = tmp_path if stored and moment == "after" else tmp_path / "saved"
    if folder != tmp_path:
        caught.value.save(str(folder))
    resumed = fm.simulate(**settings, checkpoints=folder, resume=True)
    assert [a.tobytes() for a in resumed.model.values()] == [a.tobytes() for a in whole.model.values()]
    assert without_times(resumed) == without_times(whole)


def test_a_folder_is_resumed_only_on_request_and_with_the_same_settings(tmp_path):
    fm.simulate(rounds=2, checkpoints=tmp_path)
    with pytest.raises(fm.CheckpointError, match="already holds a run"):
        fm.simulate(rounds=2, checkpoints=tmp_path)
    with pytest.raises(fm.CheckpointError, match=r"has lr = 0\.05, not 0\.1"):
        fm.simulate(rounds=3, lr=0.1, checkpoints=tmp_path, resume=True)
    with pytest.raises(fm.CheckpointError, match="has data = "):
        fm.simulate("breast_cancer", checkpoints=tmp_path, resume=True)
    assert len(fm.simulate(rounds=3, checkpoints=tmp_path, resume=True).history) == 3


def test_many_clients_cost_memory_only_where_they_hold_state(rng):
    features = rng.standard_normal((260_000, 8), np.float32)
    fm.simulate(rounds=1, strategy="scaffold")
    tracemalloc.start()
    fm.simulate(
        (features, features[:, 0] > 0), clients=100_000, sample=100, strategy="scaffold", rounds=2, eval_every=2
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000 * 706 * 4 / 2  # half of one model for each client


def test_flags_a_file_and_python_agree(fedmeld, tmp_path):
    text = '\ufeff# typed on Windows\r\ndata = "digits"\r\nBatch-Size = 16\r\nrounds = 9\r\nstrategy = "median"\r\n'
    (tmp_path / "run.toml").write_bytes(text.encode())
    code, printed, _ = fedmeld("simulate", "run.toml", "--rounds", 3, "--sample", 0.5, "--attack", "ipm", "--json")
    expected = fm.simulate(batch_size=16, rounds=3, strategy="median", sample=0.5, attack="ipm")
    assert (code, json.loads(printed)["final"]) == (0, expected.final)
    assert (
        f"median: accuracy {fm.simulate(rounds=1, strategy='median').accuracy:.4g} after 1 rounds"
        in fedmeld("simulate", "--rounds", 1, "--strategy", "median")[1]
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"roundz = 3", "Did you mean 'rounds'"),
        (b"rounds = -1", "rounds should be greater than or equal to 1"),
        (b"strategy = median", "not valid TOML"),
        ("rounds = 3".encode("utf-16"), "not UTF-8"),
        (b"a = " + b"[" * 5000, "not valid TOML"),
        (b"#" * 2_000_000, "over the limit"),
        (b"model = 'os:abort'", "a file imports nothing"),
        (b"data = 'digitz'", "Did you mean 'digits'"),
        (b"data = 3", "must be (features, labels)"),
        (b"model = 3", "model"),
        (b"attackers = 2", "need an attack"),
        (b"metric = 'rmse'", "does not suit"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_bad_file_gets_one_line(fedmeld, tmp_path, content, message):
    (tmp_path / "run.toml").write_bytes(content)
    code, _, complaint = fedmeld("simulate", "run.toml")
    assert (code, complaint.count("\n")) == (1, 1)
    assert message in complaint


def test_a_factory_by_name(fedmeld, tmp_path):
    (tmp_path / "my_nets.py").write_text("import torch\ndef small(): return torch.nn.Linear(64, 10)\n")
    assert fedmeld("simulate", "--model", "my_nets:small", "--rounds", 1)[0] == 0


def test_the_command_asks_for_the_accountant_before_it_trains(fedmeld, monkeypatch):
    monkeypatch.setitem(sys.modules, "dp_accounting", None)
    code, printed, error = fedmeld("simulate", "--strategy", "private_mean(1, 1.234)", "--rounds", 1)
    assert (code, printed) == (1, "")
    assert "pip install 'dp-accounting" in error
