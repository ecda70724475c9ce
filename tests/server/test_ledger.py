"""Every release is charged to the whole run, whatever is done with its servers, folders and steps."""

import copy
import json
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock, Timeout

import fedmeld as fm
from fedmeld.checkpoints.folder import LEDGERS
from fedmeld.checkpoints.overview import overview
from fedmeld.privacy import accounting
from fedmeld.privacy.spent import Spent, most_spent

pytestmark = pytest.mark.filterwarnings("ignore:With .* clients a round")
PRIVATE, SAMPLED = "private_mean(1, 8)", "poisson(0.5), private_mean(1, 8)"
NAMES = [f"n{k}" for k in range(40)]


def cost(unsampled, sampled=0):
    return accounting.epsilon({(8.0, 1.0): unsampled, (8.0, 0.5): sampled}, 1e-5)


def advance(server, rounds=1):
    for _ in range(rounds):
        server.step([fm.Update(delta=np.ones(4))])
    return server


def started(folder=None, rounds=2, strategy=PRIVATE, **options):
    return advance(fm.Server(np.zeros(4), strategy, checkpoints=folder, **options), rounds)


# Forks

FORKS = {
    "unsaved": lambda server, run, new: fm.Server.load(run, 1, checkpoints=None),
    "elsewhere": lambda server, run, new: fm.Server.load(run, 1, checkpoints=new),
    "saved": lambda server, run, new: server.save(new) or fm.Server.load(new),
    "copied folder": lambda server, run, new: fm.Server.load(shutil.copytree(run, new)),
    "copy": lambda server, run, new: copy.copy(server),
    "deep copy": lambda server, run, new: copy.deepcopy(server),
}


@pytest.mark.parametrize("fork", FORKS)
def test_forks_are_charged_together(fork, tmp_path):
    (server := started(tmp_path / "run")).close()
    forks = [FORKS[fork](server, tmp_path / "run", tmp_path / name) for name in "ab"]
    for one in (*forks, server, *forks):
        advance(one)
    assert [one.epsilon() for one in (server, *forks)] == [cost(7)] * 3
    assert {overview(folder)["privacy"]["epsilon"] for folder in tmp_path.iterdir()} == {cost(7)}


def test_forks_stay_linked_when_their_origin_is_gone_or_moved_aside(tmp_path):
    started(tmp_path / "run").close()
    for name in "ab":
        advance(fm.Server.load(tmp_path / "run", checkpoints=tmp_path / name))
    started(tmp_path / "run", 0, existing="move")
    advance(fm.Server.load(tmp_path / "a"))
    [aside] = tmp_path.glob("run/previous-*")
    assert (fm.Server.load(aside).epsilon(), fm.Server.load(tmp_path / "run").epsilon()) == (cost(5), 0)
    shutil.rmtree(tmp_path / "run")
    advance(fm.Server.load(tmp_path / "b"))
    assert fm.Server.load(tmp_path / "a").epsilon() == cost(6)


def test_a_replaced_round_and_a_single_save_know_the_later_releases(tmp_path):
    (server := started()).save(tmp_path)
    advance(server)
    advance(fm.Server.load(tmp_path), 2)
    advance(fm.Server.load(tmp_path, 2))
    assert [fm.Server.load(one).epsilon() for one in (tmp_path, *tmp_path.glob("replaced-*"))] == [cost(6)] * 2


def test_a_charge_holds_the_lock_of_every_folder_even_a_newer_one(tmp_path):
    account = started(tmp_path / "run", 0)._account
    advance(fm.Server.load(tmp_path / "run", checkpoints=tmp_path / "fork"))

    def charge(spent):
        for folder in tmp_path.iterdir():
            with ThreadPoolExecutor(1) as other, pytest.raises(Timeout):
                other.submit(FileLock(folder / ".ledger.lock").acquire, timeout=0).result()
        return spent.plus(8.0, 1.0)

    assert account.update(charge).ledger == {(8, 1): 2}


def test_a_charge_made_while_another_waits_for_the_lock_is_kept(tmp_path, monkeypatch):
    first, second = started(tmp_path, 0), fm.Server.load(tmp_path, checkpoints=None)

    def late(path):
        monkeypatch.undo()
        advance(second)
        return FileLock(path)

    monkeypatch.setattr("fedmeld.checkpoints.account.FileLock", late)
    assert advance(first).epsilon() == cost(2)


def test_forks_share_the_budget(tmp_path):
    started(tmp_path, 1, "private_mean(1, epsilon=1, rounds=2)")
    first, second = (fm.Server.load(tmp_path, checkpoints=None) for _ in range(2))

    def updates():
        yield fm.Update(delta=np.ones(4))
        advance(first)

    with pytest.raises(fm.BudgetError):
        second.step(updates())
    assert (second.round, second.epsilon() <= 1) == (1, True)


def test_a_server_cannot_leave_for_another_process_without_a_folder(monkeypatch):
    server = started()
    with pytest.raises(fm.CheckpointError, match=r"server\.save"):
        pickle.dumps(server)
    monkeypatch.setattr(os, "getpid", lambda: -1)
    with pytest.raises(fm.CheckpointError, match=r"server\.save"):
        advance(server)


# Damage


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("{")])
@pytest.mark.parametrize("names", [["run.json"], ["run.json", LEDGERS[0]], [LEDGERS[1]], LEDGERS])
def test_damage_never_lowers_epsilon(names, damage, tmp_path, recwarn):
    started(tmp_path).propose([np.ones(4)])
    for name in names:
        damage(tmp_path / name)
    lost = names == LEDGERS
    assert advance(fm.Server.load(tmp_path)).epsilon() == fm.Server.load(tmp_path).epsilon()
    assert fm.Server.load(tmp_path).epsilon() == (np.inf if lost else cost(4))
    assert any("is lost" in str(warning.message) for warning in recwarn) == lost


@pytest.mark.parametrize("name", LEDGERS)
def test_the_later_of_the_two_copies_counts(name, tmp_path):
    server = started(tmp_path)
    stale = (tmp_path / name).read_bytes()
    server.propose([np.ones(4)])
    (tmp_path / name).write_bytes(stale)
    assert fm.Server.load(tmp_path).epsilon() == cost(3)


def test_a_round_saved_before_another_kind_of_release_adds_nothing(tmp_path):
    server = started(tmp_path, 1, SAMPLED)
    release(server, server.select(NAMES))
    assert most_spent(Spent({(8, 1): 2}), Spent({(8, 0.5): 0})).ledger == {(8, 1): 2, (8, 0.5): 0}
    assert fm.Server.load(tmp_path, 1).epsilon() == cost(1, 1)


def test_a_ledger_too_large_to_read_back_is_never_written(tmp_path, monkeypatch):
    server = started(tmp_path)
    room = (tmp_path / LEDGERS[0]).stat().st_size + 9  # a checksum has up to ten digits
    monkeypatch.setattr("fedmeld.checkpoints.account.LARGEST_JSON_BYTES", room)
    advance(server)
    with pytest.raises(fm.CheckpointError, match="cannot hold"):
        server.commit(None, np.ones(4))
    assert fm.Server.load(tmp_path).round == 3


def test_a_ledger_of_format_1_takes_the_charges_of_forks(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "fixtures/format-1-private", tmp_path / "run")
    for _ in range(2):
        fm.Server.load(folder, 0, checkpoints=None).step([{"w": np.ones(3)}])
    assert fm.Server.load(folder).epsilon() == accounting.epsilon({(2.0, 0.5): 2, (2.0, 1.0): 2}, 1e-5)


# A new run in the same folder


@pytest.mark.parametrize("round", [1, 3])
@pytest.mark.parametrize("form", [np.copy, lambda model: {"w": model.astype(np.float16)}])
def test_starting_from_the_folders_own_model_takes_over_its_cost(round, form, tmp_path):
    started(tmp_path, 3)
    model = form(fm.Server.load(tmp_path, round).model)
    for releases in 4, 5:
        server = fm.Server(model, PRIVATE, checkpoints=tmp_path, existing="move")
        server.step([server.model])
        assert server.epsilon() == cost(releases)
    assert started(tmp_path, 1, existing="move").epsilon() == cost(1)


def test_a_model_that_has_barely_moved_is_still_told_from_the_first(tmp_path):
    first, strategy = np.full(4, 1e6), {"strategy": PRIVATE, "checkpoints": tmp_path, "existing": "move"}
    trained = advance(fm.Server(first, **strategy)).model
    assert [fm.Server(model, **strategy).epsilon() for model in (first, trained)] == [0, cost(1)]


@pytest.mark.parametrize("strategy", ["mean", "private_mean(1, insecure_noise_seed=0)"])
def test_starting_from_a_model_that_the_folder_made_without_privacy_guarantees_nothing(strategy, tmp_path):
    model = started(tmp_path, 1, strategy).model
    assert fm.Server(model, PRIVATE, checkpoints=tmp_path, existing="move").epsilon() == np.inf


# Draws


def release(server, names):
    server.step([fm.Update(delta=np.ones(4), client=name) for name in names])
    return server.epsilon()


@pytest.mark.parametrize("between", [lambda server: None, lambda server: server.skip("too few")])
def test_only_the_first_draw_since_a_release_amplifies(between):
    server = started(rounds=0, strategy=SAMPLED)
    first = server.select(NAMES)
    between(server)
    assert server.select(NAMES) == first
    assert release(server, first) == cost(0, 1)
    server.select(NAMES)
    between(server)
    server.select(NAMES[1:])
    assert release(server, server.select(NAMES)) == cost(1, 1)
    server.invite(server.select(NAMES)[1:])
    assert release(server, server.select(NAMES)) == cost(2, 1)
    assert release(server, server.select(NAMES)) == cost(2, 2)


def test_after_a_discarded_release_select_draws_afresh():
    server = started(rounds=0, strategy=SAMPLED)
    server.select(NAMES)
    server.propose([])
    assert release(server, server.select(NAMES)) == cost(0, 2)


def test_a_round_that_cannot_be_released_costs_nothing(tmp_path):
    server = started(tmp_path, 1)
    with pytest.raises(fm.RoundError, match="needs a size"):
        server.step([])
    advance(fm.Server.load(tmp_path))
    with pytest.raises(fm.CheckpointError, match="taken over"):
        advance(server)
    assert server.epsilon() == cost(2)


def test_swamping_noise_is_announced_before_anyone_trains():
    with pytest.warns(fm.FedmeldWarning, match="With 2 clients"):
        started(rounds=0).select(NAMES[:2])


def test_a_copy_cannot_use_the_same_draw_again():
    server = started(rounds=0, strategy=SAMPLED)
    names, twin = server.select(NAMES), copy.deepcopy(server)
    assert (release(server, names), release(twin, names)) == (cost(0, 1), cost(1, 1))


def test_a_redraw_that_the_budget_refuses_leaves_the_first_draw():
    server = started(rounds=0, strategy="poisson(0.5), private_mean(1, epsilon=1, rounds=1)")
    first = server.select(NAMES)
    with pytest.raises(fm.BudgetError, match="first draw"):
        server.select(first)
    assert release(server, server.select(NAMES)) <= 1
    with pytest.raises(fm.BudgetError, match=r"budget of 1\.$"):
        server.select(NAMES)


@pytest.mark.parametrize("other", ["poisson(0.1), private_mean(1, 8)", "poisson(0.5), private_mean(1, 80)"])
def test_privacy_cannot_be_retuned(other):
    with pytest.raises(fm.StrategyError, match="keeps its steps and its privacy"):
        started(rounds=0, strategy=SAMPLED).retune(other)


def test_the_time_of_a_secret_round_is_not_saved(tmp_path):
    server = started(tmp_path, 1, SAMPLED)
    assert [len(one["time"]) for one in (server.last_record, overview(tmp_path))] == [len("2000-01-01")] * 2


@pytest.mark.parametrize("arrive", [list, iter])
def test_the_denominator_counts_those_who_were_expected(arrive):
    server = fm.Server(np.zeros(1), "poisson(1), private_mean(1, 0)", population=8)
    assert server.propose(arrive([np.ones(1)]), rejected={"late": "silent"}).model == 1 / 2
    server.select(NAMES[:4])
    assert server.propose(arrive([fm.Update(np.ones(1), client="n0")])).model == 1 / 8


# Models from elsewhere

AMENDS = [
    lambda server, model, **word: server.adopt(model, **word),
    lambda server, model, **word: server.commit(server.propose([np.ones(4)]), model, **word),
]


@pytest.mark.parametrize("amend", AMENDS)
def test_only_the_caller_can_say_whether_another_model_is_private(amend, tmp_path):
    server = started(tmp_path)
    before = server.model
    with pytest.raises(fm.StrategyError, match="keeps_privacy=True"):
        amend(server, np.ones(4))
    amend(server, before)
    amend(server, before / 2, keeps_privacy=True)
    assert server.epsilon() <= cost(5)
    amend(server, np.ones(4), keeps_privacy=False)
    assert (server.epsilon(), fm.Server.load(tmp_path, 0).epsilon()) == (np.inf, np.inf)


def test_a_proposals_own_model_needs_no_word_and_a_round_without_one_has_no_guarantee():
    server = started(rounds=0)
    server.commit(proposal := server.propose([np.ones(4)]), proposal.model)
    assert server.epsilon() == cost(1)
    server.commit(None, np.ones(4), keeps_privacy=True)
    assert server.epsilon() == np.inf


def test_a_round_that_fails_once_the_noise_is_drawn_is_charged():
    server = started(rounds=0, validate=lambda model: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        advance(server)
    overflowing = fm.Server(np.zeros(4, np.float16), "private_mean(1e9, 8)")
    with pytest.raises(fm.RoundError, match="not be finite"):
        advance(overflowing)
    assert server.epsilon() == overflowing.epsilon() == cost(1)


# Repeatable noise


def test_repeatable_noise_has_no_finite_epsilon():
    server = started(strategy="private_mean(1, 8, insecure_noise_seed=0)")
    assert (server.epsilon(), server.would_be_epsilon()) == (np.inf, cost(2))


@pytest.mark.slow
def test_repeatable_noise_only_says_what_it_would_cost(fedmeld, tmp_path):
    run = fm.simulate("breast_cancer", model="linear", clients=3, rounds=2, strategy=PRIVATE, checkpoints=tmp_path)
    assert (run.server.epsilon(), fm.Server.load(tmp_path).epsilon()) == (np.inf, np.inf)
    shown = json.loads(fedmeld("inspect", tmp_path, "--json")[1])["privacy"]
    assert (shown["epsilon"], shown["would_be_site_epsilon"]) == (None, cost(2))
    assert run.final["would_be_site_epsilon"] == cost(2)
    texts = [fedmeld(command, tmp_path)[1] for command in ("inspect", "report")]
    texts.append((tmp_path / "report/report.html").read_text(encoding="utf-8"))
    assert all(text.count("ε = ") == text.count("would cost ε = ") > 0 for text in texts)


# Users' steps


@pytest.mark.parametrize("method", ["combine", "terms", "denominator", "finish", "privacy", "objection"])
def test_a_subclass_cannot_replace_part_of_the_mechanism(method):
    mixin = type("Mixin", (), {method: lambda *_: None})
    with pytest.raises(fm.StrategyError, match=f"replaces '{method}'"):
        type("Leaky", (mixin, fm.PrivateMean), {"__module__": __name__})


class _Preset(fm.PrivateMean):
    clip: float = 1


class _Pretends(fm.Mean):
    def privacy(self, sampling_rate):
        return _Preset().privacy(sampling_rate)


def test_a_subclass_may_set_defaults_and_a_rule_that_draws_no_noise_guarantees_nothing():
    assert started(strategy=_Preset(noise_multiplier=8)).epsilon() == cost(2)
    assert started(strategy=_Pretends()).epsilon() == np.inf


@pytest.mark.parametrize(
    ("kind", "method", "settings"),
    [(fm.Poisson, "draw", {"rate": 0.1}), (fm.Uniform, "observe", {"size": 2}), (fm.ClientAlgorithm, "receive", {})],
)
def test_a_step_with_a_channel_around_the_noise_is_refused(kind, method, settings):
    step = type("_Mine", (kind,), {method: lambda *_: None, "__module__": __name__})(**settings)
    with pytest.raises(fm.StrategyError, match="cannot be used with"):
        fm.Strategy(step, PRIVATE)


def filtering(function, rule="private_mean(1, 0)"):
    members = {"apply": lambda _, cohort, context: function(cohort, context), "per_client": True}
    return fm.Server(np.zeros(2), fm.Strategy(type("_Mine", (fm.Filter,), members | {"__module__": __name__})(), rule))


@pytest.mark.parametrize("arrive", [list, iter])
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda cohort, _: cohort.map(lambda tile: tile.clip(-0.5, 0.5)), [0.25, 0.1]),
        (lambda cohort, _: cohort.map(lambda tile: tile.sum(axis=0) + 0 * tile), [0.5, 0.1]),
        (lambda cohort, _: cohort.take(cohort.norms() < 9), [0, 0.1]),
        (lambda cohort, _: cohort.rebased(cohort.update(0)), [0, 0]),
        (lambda cohort, _: cohort.map(lambda tile: np.where(tile > 9, np.inf, tile)), [0, 0.1]),
        (lambda cohort, context: context.reject(cohort, {"1": "no"} if "0" in cohort.names else {}), [0.5, 0.1]),
    ],
)
def test_a_users_filter_sees_one_client_and_is_clipped_afterwards(function, expected, arrive):
    server = filtering(function)
    server.step(arrive([np.array([1000.0, 0]), np.array([0, 0.2])]))
    np.testing.assert_allclose(server.model, expected, atol=1e-12)


def test_a_streamed_filter_that_maps_takes_effect_without_privacy_too():
    server = filtering(lambda cohort, _: cohort.map(np.sign), "mean")
    server.step(iter([np.array([9.0, -9]), np.array([9.0, 9])]))
    assert server.model.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda cohort, context: context.state.update(seen=cohort.norms()) or cohort, "keeps state"),
        (lambda cohort, _: cohort.take([0, 0]), "once"),
    ],
)
def test_a_filter_that_remembers_or_repeats_is_refused_before_any_release(function, cause):
    server = filtering(function)
    with pytest.raises(fm.StrategyError, match=cause):
        server.step([np.ones(2)])
    assert server.epsilon() == 0
