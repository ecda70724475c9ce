"""Correlated noise: its maths against dense matrices, and the limits that the server enforces."""

import copy
import itertools
import json
import shutil

import numpy as np
import pytest
from scipy.linalg import block_diag, solve_triangular, toeplitz

import fedmeld as fm
from fedmeld import testing
from fedmeld.privacy.blt import best_blt
from fedmeld.privacy.randomness import cipher_stream

pytestmark = pytest.mark.filterwarnings("ignore:With .* clients a round")
NAMES = list("abcdef")


def dense(rounds, separation, participations):
    theta, omega = map(np.array, best_blt(rounds, separation, participations))
    return np.tril(toeplitz([1, *(omega @ theta**t for t in range(rounds - 1))]))


def blt(rounds=8, separation=3, sampler="uniform(2), ", **more):
    step = fm.PrivateMean(2, noise="blt", rounds=rounds, min_separation=separation, **more)
    return fm.Strategy(f"{sampler}{step}")


def run(server, rounds, names=NAMES, arrive=list):
    """Who was accepted in each round."""
    size = len(server.model)
    return [
        server.step(arrive([fm.Update(delta=np.zeros(size), client=name) for name in server.select(names)])).accepted
        for _ in range(rounds)
    ]


@pytest.mark.parametrize("arrive", [list, iter])
def test_the_streamed_noise_is_the_dense_solution(arrive):
    server, moves = fm.Server(np.zeros(5), blt(40, 3, noise_multiplier=1.5, insecure_noise_seed=7)), []
    for _ in range(40):
        before = server.model
        run(server, 1, arrive=arrive)
        moves.append(server.model - before)
    z = [cipher_stream(server.strategy.privacy.secret("noise", t)).standard_normal(5) for t in range(40)]
    matrix = dense(40, 3, 14)
    deviation = 1.5 * 2 * np.linalg.norm(matrix[:, ::3].sum(axis=1)) / 2
    np.testing.assert_allclose(moves, deviation * solve_triangular(matrix, z, lower=True), atol=1e-11)


def test_secret_noise_is_correlated_as_planned_and_no_stretch_of_it_repeats():
    server = fm.Server(np.zeros(70_000), blt(12, 6, "uniform(1), "))
    run(server, 12)
    matrix = dense(12, 6, 2)
    deviation = 2 * np.linalg.norm(matrix[:, ::6].sum(axis=1)) * np.linalg.norm(np.linalg.inv(matrix).sum(axis=0))
    assert server.model.std() == pytest.approx(deviation, rel=0.02)
    assert len(set(server.model)) == 70_000


@pytest.mark.parametrize("limits", [(9, 3, 3), (10, 3, 2), (8, 1, 3), (7, 7, 1)])
def test_no_allowed_pattern_beats_the_sensitivity_even_after_a_restart(limits):
    (rounds, separation, most), matrix = limits, dense(*limits)
    patterns = [
        list(turns)
        for count in range(1, most + 1)
        for turns in itertools.combinations(range(rounds), count)
        if (np.diff(turns) >= separation).all()
    ]
    restarted = [block_diag(matrix[:cut, :cut], matrix[cut:, cut:]) for cut in range(rounds)]
    worst = max(np.linalg.norm(one[:, turns].sum(axis=1)) for one in restarted for turns in patterns)
    assert best_blt(*limits).sensitivity(*limits) == pytest.approx(worst, rel=1e-12)


def test_over_a_long_run_the_error_is_under_a_fifth_of_independent_noise():
    matrix = dense(1000, 100, 10)
    sums = solve_triangular(matrix, np.eye(1000), lower=True).cumsum(axis=0)
    error = np.linalg.norm(matrix[:, ::100].sum(axis=1)) * np.sqrt((sums**2).sum() / 1000)
    independent = np.sqrt(10 * np.arange(1, 1001).mean())
    assert error < independent / 5
    assert blt(1000, 100).privacy.gain() == pytest.approx(independent / error)


def test_the_whole_run_costs_one_gaussian_release_and_then_ends():
    server = fm.Server(np.zeros(1), blt(4, noise_multiplier=1))
    run(server, 4)
    assert server.epsilon() == pytest.approx(4.377, abs=1e-3)
    with pytest.raises(fm.BudgetError, match="planned for 4"):
        server.select(NAMES)
    run(planned := fm.Server(np.zeros(1), blt(4, epsilon=3)), 4)
    assert 2.99 < planned.epsilon() <= 3


def test_a_run_that_starts_from_a_spent_one_cannot_afford_its_first_round(tmp_path):
    run(server := fm.Server(np.zeros(1), blt(4, noise_multiplier=9), checkpoints=tmp_path), 1)
    with pytest.raises(fm.BudgetError, match="budget of 3"):
        fm.Server(server.model, blt(4, epsilon=3), checkpoints=tmp_path, existing="move").select(NAMES)


@pytest.mark.parametrize("sampler", ["uniform(2), ", "uniform(0.34), "])
@pytest.mark.parametrize("seed", [None, 1])
def test_selection_keeps_the_limits_across_resumes(sampler, seed, tmp_path):
    strategy = blt(9, 3, sampler, max_participations=2, insecure_noise_seed=seed)
    rounds = []
    for _ in range(9):
        with fm.Server(np.zeros(1), strategy, checkpoints=tmp_path, existing="resume") as server:
            rounds += run(server, 1)
    assert sorted(itertools.chain(*rounds[:3])) == NAMES
    assert rounds[3:] == [*rounds[:3], [], [], []]


@pytest.mark.parametrize("arrive", [list, iter])
@pytest.mark.parametrize("invites", [False, True])
def test_an_ineligible_client_is_rejected_and_counts_as_zero(arrive, invites):
    server = fm.Server(np.zeros(1), blt(sampler="", noise_multiplier=0))

    def step(*names):
        if invites:
            server.invite(names)
        return server.step(arrive([bytes(fm.Update(delta=np.ones(1) / ord(name), client=name)) for name in names]))

    step("a")
    report = step("a", "b")
    assert (report.accepted, server.model[0]) == (["b"], pytest.approx(1 / ord("a") + 1 / ord("b") / 2))
    assert "min_separation is 3" in report.rejected["a"]
    assert (step("a").accepted, step("a").accepted) == ([], ["a"])
    assert "took part 1 releases ago" in server.ineligible(["a"])["a"]


def test_a_place_that_nobody_can_fill_counts_as_zero():
    server = fm.Server(np.zeros(1), blt(sampler="uniform(4), ", noise_multiplier=0))
    for _ in range(2):
        server.step([fm.Update(delta=np.ones(1), client=name) for name in server.select(NAMES)])
    assert server.model[0] == 4 / 4 + 2 / 4


def test_with_one_turn_each_a_newcomer_is_eligible():
    assert sorted(itertools.chain(*run(fm.Server(np.zeros(1), blt(8, 1, max_participations=1)), 5))) == NAMES


@pytest.mark.parametrize(("separation", "remembered"), [(1, 0), (2, 2)])
def test_the_ledger_holds_only_the_turns_that_matter(separation, remembered, tmp_path):
    server = fm.Server(np.zeros(1), blt(8, separation, ""), checkpoints=tmp_path)
    for name in NAMES:
        run(server, 1, [name])
    assert len(json.loads((tmp_path / "privacy-ledger.json").read_bytes())["series"]["turns"]) == remembered


def test_another_rule_cannot_borrow_the_noise():
    class _Borrows(fm.Rule):
        def combine(self, cohort, context):
            return blt().rule.combine(cohort, context)

    with pytest.raises(fm.StrategyError, match="private_mean itself"):
        fm.Server(np.zeros(1), _Borrows()).step([np.ones(1)])


def test_a_turn_is_used_whatever_the_client_sends():
    server = fm.Server(np.zeros(1), blt(sampler=""))
    server.select(["a", "b"])
    server.step([fm.Update([np.nan], client="a")])
    assert list(server.ineligible(NAMES)) == ["a", "b"]


def test_a_nameless_update_is_refused_unless_there_are_no_limits():
    with pytest.raises(fm.RoundError, match="client=name"):
        fm.Server(np.zeros(1), blt(sampler="")).step([np.ones(1)])
    assert fm.Server(np.zeros(1), blt(8, 1, "")).step([np.ones(1)]).accepted == ["0"]


def test_a_repeated_or_rewound_round_uses_up_turns_and_rounds(tmp_path):
    server = fm.Server(np.zeros(1), blt(4, 4, ""), checkpoints=tmp_path)
    updates = [fm.Update(np.ones(1), client="a")]
    assert [server.propose(updates).report.accepted for _ in range(2)] == [["a"], []]
    for _ in range(2):
        assert fm.Server.load(tmp_path, 0, checkpoints=None).step(updates).accepted == []
    with pytest.raises(fm.BudgetError):
        server.step(updates)


@pytest.mark.parametrize(("rounds", "cause"), [(8, "Another server"), (1, "planned for 1")])
def test_a_fork_that_takes_a_client_or_the_last_round_meanwhile_stops_the_round(rounds, cause):
    server = fm.Server(np.zeros(1), blt(rounds, sampler=""))

    def updates():
        yield fm.Update(np.ones(1), client="a")
        copy.copy(server).step([fm.Update(np.ones(1), client="a")])

    with pytest.raises(fm.RoundError, match=cause):
        server.step(updates())


def test_the_buffers_restart_when_another_process_takes_a_turn(tmp_path):
    server = fm.Server(np.zeros(50_000), blt(12, 6, "uniform(1), "), checkpoints=tmp_path)
    run(server, 1)
    run(fm.Server.load(tmp_path, checkpoints=None), 1)
    first = server.model
    run(server, 1)
    assert abs(np.corrcoef(first, server.model - first)[0, 1]) < 0.03
    assert (server.model - first).std() == pytest.approx(first.std(), rel=0.02)


def test_no_file_holds_the_buffers_and_twins_get_other_noise(tmp_path):
    with fm.Server(np.zeros(10_000), blt(), checkpoints=tmp_path / "run") as server:
        run(server, 2, [f"clinic{k}" for k in range(6)])
    others = [path.read_text() for path in tmp_path.rglob("*") if path.is_file() and path.name != "model.safetensors"]
    assert (max(map(len, others)) < 3000, "clinic" in "".join(others)) == (True, False)
    twins = [fm.Server.load(shutil.copytree(tmp_path / "run", tmp_path / name)) for name in "ab"]
    for twin in twins:
        run(twin, 1)
    assert twins[0].model[0] != twins[1].model[0]


def test_repeatable_noise_resumes_and_previews_with_the_same_bits():
    testing.check_step(blt(9, 2, "uniform(5), ", insecure_noise_seed=1))
    run(server := fm.Server(np.zeros(3), blt(insecure_noise_seed=1)), 2)
    updates = [fm.Update(np.ones(3), client=name) for name in server.select(NAMES)]
    preview = server.preview(updates)
    server.step(updates)
    assert preview.tolist() == server.model.tolist()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("private_mean(1, noise='blt')", "give rounds"),
        ("private_mean(1, noise='blt', rounds=5, quantile=0.5)", "drop quantile"),
        ("private_mean(1, min_separation=5)", "belong to"),
        ("poisson(0.1), private_mean(1, noise='blt', rounds=5)", "use uniform"),
    ],
)
def test_what_does_not_fit_is_refused(text, cause):
    with pytest.raises(fm.StrategyError, match=cause):
        fm.Strategy(text)


def test_the_command(fedmeld):
    arguments = "privacy", "--blt", "--rounds", 1000, "--min-separation", 100, "--epsilon", 4.377
    found = json.loads(fedmeld(*arguments, "--json")[1])
    assert (found["noise_multiplier"], found["max_participations"]) == (pytest.approx(1, abs=2e-3), 10)
    assert "5.8 times the error" in fedmeld(*arguments)[1]
    assert "use uniform" in fedmeld(*arguments, "--rate", 0.1)[2]
