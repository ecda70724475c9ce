import json
import logging

import numpy as np
import pytest

import fedmeld as fm
from fedmeld import Update
from fedmeld.privacy import accounting

pytestmark = pytest.mark.filterwarnings("ignore:With .* clients a round")
NAMES = [f"site{k}" for k in range(200)]


def run(server, rounds, names=NAMES):
    for _ in range(rounds):
        model = server.model
        server.step([Update(model, client=name, metrics={"loss": 0.123}) for name in server.select(names)])
    return server


@pytest.mark.parametrize(
    ("sampler", "rounds", "expected"), [("", 1, 4.377), ("", 10, 17.857), ("poisson(0.01),", 1000, 1.828)]
)
def test_published_epsilons(sampler, rounds, expected):
    server = run(fm.Server([0.0], f"{sampler} private_mean(clip=1, noise_multiplier=1)"), rounds, NAMES[:20])
    assert server.epsilon(1e-5) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("arrive", [list, iter])
@pytest.mark.parametrize(
    ("strategy", "deviation"),
    [
        ("private_mean(3, 2)", 6 / 8),
        ("private_mean(3, 2, quantile=0.5)", 6 / 8 / np.sqrt(0.75)),
        ("poisson(0.25), private_mean(3, 2)", 6 / 2),
    ],
)
def test_the_noise_is_what_is_claimed_however_few_reply(strategy, deviation, arrive):
    server = fm.Server(np.zeros(400_000, np.float32), strategy)
    server.step(arrive([Update(server.model, client=name) for name in server.select(NAMES[:8])[:1]]))
    noise = server.model / deviation
    assert (noise.mean(), noise.std(), (noise**4).mean() / 3) == pytest.approx((0, 1, 1), abs=0.04)
    assert noise.std() == pytest.approx(1, abs=0.007)
    spectrum = np.abs(np.fft.rfft(noise)) ** 2
    assert np.abs(np.fft.irfft(spectrum)[1:]).max() < 0.02 * len(noise)  # no stretch of it repeats


def test_noise_and_selection_ignore_the_seed_and_are_new_after_a_resume(tmp_path):
    run(fm.Server([0.0], "poisson(0.5), private_mean(1)", checkpoints=tmp_path, seed=1), 1)
    twins = [fm.Server.load(tmp_path, checkpoints=None) for _ in range(2)]
    assert twins[0].select(NAMES) == twins[0].select(NAMES) != twins[1].select(NAMES)
    assert run(twins[0], 1).model != run(twins[1], 1).model


@pytest.mark.parametrize("start", [0.05, 200])
def test_adaptive_clipping_converges_from_above_and_below(start):
    server = fm.Server([0.0], fm.PrivateMean(start, 0.01, quantile=0.5, insecure_noise_seed=0))
    for _ in range(120):
        before = server.model
        server.step(list(before + np.linspace(1, 9, 60)[:, None]))
    assert (server.model - before)[0] == pytest.approx(4, abs=0.15)  # the mean of 1..9 clipped at 5


def test_a_budget_is_used_and_never_overspent():
    server = run(fm.Server([0.0], "poisson(0.2), private_mean(1, epsilon=2, rounds=12)"), 12)
    assert 1.99 < server.epsilon() <= 2
    with pytest.raises(fm.BudgetError, match="over the budget of 2"):
        run(server, 1)
    assert server.round == 12


def test_no_amplification_unless_our_sampler_drew_the_round():
    server = fm.Server([0.0], "poisson(0.01), private_mean(1)")
    server.step([[1.0]])
    assert server.epsilon(1e-5) == pytest.approx(4.377, abs=1e-3)
    assert run(fm.Server([0.0], "uniform(2), private_mean(1)"), 1).epsilon(1e-5) == server.epsilon(1e-5)


def test_an_empty_round_is_noised_and_charged():
    server = fm.Server([0.0], "poisson(0.001), private_mean(1)")
    server.select(["a"])
    server.step([Update([1.0], client="uninvited")])
    assert server.model != 0 < server.epsilon(1e-9)


@pytest.mark.parametrize("released", [False, True])
def test_nothing_unnoised_is_logged_or_saved(released, tmp_path, caplog):
    caplog.set_level(logging.INFO, "fedmeld")
    strategy = fm.Strategy("poisson(0.5)", fm.PrivateMean(1, freeze_buffers=True, release_metrics=released))
    server = fm.Server({"w": [0.0], "bn.running_var": [1.0], "n": 0}, strategy, checkpoints=tmp_path)
    model = {"w": [9.0], "bn.running_var": [5.0], "n": 77}
    server.select(NAMES)
    report = server.step([Update(model, client=name, metrics={"loss": 0.125}) for name in NAMES])
    assert (server.model["bn.running_var"], server.model["n"], report.norms) == (1, 0, {})
    written = caplog.text + "".join(path.read_text() for path in tmp_path.rglob("*.json*"))
    assert ("site" in written, "accepted" in written, "0.125" in written) == (False, False, released)


def test_what_would_leak_is_refused():
    with pytest.raises(fm.StrategyError, match="GroupNorm"):
        fm.Server({"w": [0.0], "bn.running_var": [1.0]}, "private_mean(1)")
    with pytest.raises(fm.StrategyError, match="release_metrics"):
        fm.Server([0.0], "private_mean(1)", keep=fm.Keep(lowest="loss"))
    with pytest.raises(fm.StrategyError, match="min_updates"):
        fm.Server([0.0], "private_mean(1)", min_updates=3)


def test_swamping_noise_is_announced_with_figures():
    with pytest.warns(fm.FedmeldWarning, match=r"With 4 clients.*10,000 parameters.*25 times.*equal at 100 clients"):
        fm.Server(np.zeros(10_000), "private_mean(1)", population=4)


def test_loading_an_earlier_round_never_lowers_the_privacy_spent(tmp_path):
    spent = run(fm.Server([0.0], "private_mean(1)", checkpoints=tmp_path), 3).epsilon()
    earlier = fm.Server.load(tmp_path, 1)
    assert (earlier.round, earlier.epsilon()) == (1, spent)
    run(earlier, 1)
    (tmp_path / "run.json").unlink()
    assert fm.Server.load(tmp_path, 0).epsilon() == accounting.epsilon({(1.0, 1.0): 4}, 1e-5)


def test_the_command_converts_both_ways(fedmeld):
    settings = ("--rounds", 1000, "--rate", 0.01, "--json")
    assert json.loads(fedmeld("privacy", "--noise-multiplier", 1, *settings)[1])["epsilon"] == pytest.approx(
        1.828, abs=1e-3
    )
    assert json.loads(fedmeld("privacy", "--epsilon", 1.828, *settings)[1])["noise_multiplier"] == pytest.approx(
        1, abs=2e-3
    )
    assert "either" in fedmeld("privacy", "--rounds", 5)[2]
