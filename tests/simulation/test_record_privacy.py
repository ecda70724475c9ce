"""`dp_sgd` in the simulator."""

import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import fedmeld as fm
from fedmeld.client import ledger
from fedmeld.privacy import accounting
from fedmeld.simulation.store import StateLog

pytest.importorskip("dp_accounting")


def sites(*sizes, regression=False):
    rng = np.random.default_rng(0)
    features = [3 * rng.standard_normal((size, 5), np.float32) for size in sizes]
    return [(x, x[:, 0] if regression else np.arange(len(x)) % 3) for x in features]


def simulated(strategy, sizes=(40, 20), regression=False, **settings):
    data = sites(*sizes, regression=regression)
    return fm.simulate(data, test=data[0], strategy=strategy, **{"model": "mlp(6)", "rounds": 3} | settings)


@pytest.mark.parametrize("regression", [False, True])
def test_the_built_in_network_clips_as_a_torch_module_does(regression):
    start = simulated("mean", regression=regression, rounds=1, lr=1e-30, model="mlp([6, 4])").model
    net = nn.Sequential(nn.Linear(5, 6), nn.ReLU(), nn.Linear(6, 4), nn.ReLU(), nn.Linear(4, 1 if regression else 3))
    net.load_state_dict({name: torch.from_numpy(tensor) for name, tensor in start.items()})
    ours, module, unclipped = (
        {name: np.asarray(tensor) for name, tensor in run.model.items()}
        for clip, model in ((1, "mlp([6, 4])"), (1, net), (1e3, "mlp([6, 4])"))
        for run in [simulated(f"dp_sgd({clip}, 0), fedprox", regression=regression, model=model, stragglers=0.5)]
    )
    torch.testing.assert_close(ours, module)
    assert np.abs(ours["4.weight"] - unclipped["4.weight"]).max() > 1e-3


def test_the_noise_is_that_of_real_sites():
    settings = {"sizes": (20, 20), "rounds": 1, "local_steps": 1, "model": "mlp(9999)", "lr": 0.01}
    noisy, plain = (simulated(f"dp_sgd(1e-3, {noise})", **settings).model["0.weight"].ravel() for noise in (3000, 0))
    assert stats.kstest((noisy - plain) / (0.01 * 3 / 10 / 2**0.5), "norm").pvalue > 1e-4


def test_a_row_that_overflows_counts_as_zero():
    data = sites(40, 20)
    data[0][0][0] = 3e38
    run = fm.simulate(data, test=data[1], strategy="dp_sgd(1, 0)", batch_size=40, rounds=1)
    assert run.history[0]["accepted"] == ["0", "1"]


def test_a_run_repeats_resumes_and_says_what_it_would_cost_the_worst_site(tmp_path):
    strategy = "dp_sgd(1, 12, delta=1e-6), personal(1), clip(9), mean"
    whole = simulated(strategy)
    simulated(strategy, rounds=1, checkpoints=tmp_path)
    resumed = simulated(strategy, checkpoints=tmp_path, resume=True)
    assert resumed.final == whole.final
    assert whole.final["would_be_record_epsilon"] == accounting.epsilon({(12, 1 / 2): 6}, 1e-6)
    assert whole.final["would_be_record_epsilon"] > accounting.epsilon({(12, 1 / 4): 12}, 1e-6)
    assert (whole.final["would_be_record_delta"], whole.server.epsilon()) == (1e-6, math.inf)
    assert "train_loss" not in str(whole.history)


def test_epsilon_alone_is_spread_over_the_runs_rounds():
    run = simulated("dp_sgd(clip=1, epsilon=0.2)", sizes=(20, 20))
    assert (run.stopped, run.final["would_be_record_epsilon"]) == (None, pytest.approx(0.199, abs=0.001))
    with pytest.warns(fm.FedmeldWarning, match="over the budget"):
        assert simulated("dp_sgd(clip=1, epsilon=0.2, rounds=3)", sizes=(20, 20), rounds=9).server.round == 3


def test_a_round_that_the_server_skips_is_still_charged(tmp_path):
    names = []

    class FailsOnce(fm.Filter):
        def apply(self, cohort, context):
            names.extend(cohort.names)
            if context.round == 1:
                raise fm.RoundError("Not this one.")
            return cohort

    settings = {"sample": 1, "sizes": (20,) * 9, "rounds": 4, "checkpoints": tmp_path, "resume": True, "seed": 2}
    strategy = fm.Strategy("dp_sgd(1, 12)", FailsOnce())
    simulated(strategy, **settings)
    assert names.count(names[1]) == 1, "a later round would have saved its ledger"
    states = StateLog(tmp_path).read(4).values()
    assert sum(sum(ledger.read(state).values()) for state in states) == 4 * 2


@pytest.mark.parametrize("rule", ["median", "private_mean(clip=1)"])
def test_the_command_ends_with_what_each_record_would_cost(fedmeld, rule):
    flags = "--clients", "3", "--rounds", "2", "--local-steps", "1", "--batch-size", "2000"
    _, output, _ = fedmeld("simulate", "digits", "--strategy", f"dp_sgd(1, 5), {rule}", *flags)
    last = " ".join(output.split()).partition("after 2 rounds")[2]
    assert "would cost" in last
    assert last.endswith(f"ε = {accounting.epsilon({(5, 1): 2}, 1e-5):.4g} at δ = 1e-05 for each record.")
