"""Rounds that the caller splits, skips or amends."""

import numpy as np
import pytest

import fedmeld as fm
from fedmeld.checkpoints import snapshot


def updates(*values):
    return [fm.Update([np.full(2, float(value))], client=str(k)) for k, value in enumerate(values)]


def server_in(folder, strategy="mean", **options):
    return fm.Server([np.zeros(2)], strategy, checkpoints=folder, **options)


def test_a_proposal_changes_nothing_until_it_is_committed_and_only_once(tmp_path):
    server = server_in(tmp_path, validate=lambda model: model[0][0])
    proposal = server.propose(updates(1, 3), rejected={"late": "it did not reply"})
    assert (proposal.model[0][0], server.round, fm.Server.load(tmp_path).round) == (2, 0, 0)
    record = server.commit(proposal, [np.full(2, 7.0)], note=1)
    assert (record["rejected"], record["score"], record["note"]) == ({"late": "it did not reply"}, 7, 1)
    assert fm.Server.load(tmp_path).model[0][0] == 7
    with pytest.raises(fm.RoundError, match="next round"):
        server.commit(proposal)


def test_a_skipped_round_counts_once_a_later_one_is_saved(tmp_path):
    server = server_in(tmp_path)
    server.skip("nobody came")
    server.annotate(evaluation={"loss": 1})
    assert (server.round, fm.Server.load(tmp_path).round) == (1, 0)
    server.step(updates(1))
    assert [record.get("skipped") for record in fm.Server.load(tmp_path).history] == ["nobody came", None]


def test_adopting_resets_the_master_copy_and_refuses_a_bad_model():
    server = fm.Server([np.zeros(2, np.float16)], "sgd(lr=0.5)")
    server.adopt([np.full(2, 4.0)])
    for bad in ([np.full(2, np.nan)], [np.ones(3)], [np.full(2, 1e9)]):
        with pytest.raises(fm.ModelError, match="new global model"):
            server.adopt(bad)
    server.step(updates(6))
    assert server.model[0].tolist() == [5, 5]


def test_a_failed_adoption_keeps_the_old_checkpoint(tmp_path, monkeypatch):
    server = server_in(tmp_path, keep=1)
    server.step(updates(1))

    def full_disk(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(snapshot, "write", full_disk)
    with pytest.raises(fm.CheckpointError):
        server.adopt([np.full(2, 9.0)])
    assert server.model[0][0] == fm.Server.load(tmp_path).model[0][0] == 1


def test_the_callers_own_choice_does_not_amplify_privacy():
    server = fm.Server([np.zeros(2)], "poisson(0.9), private_mean(clip=1)")
    server.invite(["0", "1", "2"])
    server.step(updates(1, 2, 3))
    assert server.epsilon() == pytest.approx(4.377, abs=2e-3)


def test_select_takes_a_size():
    names = list("abcdef")
    assert len(fm.Server([np.zeros(2)]).select(names, 2)) == 2
    ranking = fm.HighestQuality(1.0, {"c": 9, "e": 8}, explore=0)
    assert fm.Server([np.zeros(2)], ranking).select(names, 2) == ["c", "e"]


def test_retuning_keeps_the_state_and_may_not_change_the_steps():
    server = fm.Server([np.zeros(2)], "momentum(0.5)")
    server.step(updates(1))
    server.retune("momentum(0.5, lr=2)")
    server.step(updates(1))
    assert server.model[0][0] == 1 + 2 * 0.5
    with pytest.raises(fm.StrategyError, match="keeps its steps"):
        server.retune("adam")


def test_what_becomes_of_a_run_in_the_folder(tmp_path):
    server_in(tmp_path, existing="resume").step(updates(1))
    with pytest.raises(fm.CheckpointError, match="already holds"):
        server_in(tmp_path)
    assert server_in(tmp_path, existing="resume").round == 1
    assert server_in(tmp_path, existing="move").round == 0
    assert [fm.Server.load(folder).round for folder in tmp_path.glob("previous-*")] == [1]


def test_retuning_between_the_halves_of_a_round_holds():
    server = server_in(None, "sgd")
    proposal = server.propose(updates(1))
    server.retune("sgd(lr=2)")
    server.commit(proposal)
    assert server.strategy.optimizer.lr == 2


def test_notes_may_hold_tensors_and_nan(tmp_path):
    server = server_in(tmp_path, keep=fm.Keep(1, highest="grade"))
    server.commit(server.propose(updates(1)), sizes=np.arange(2))
    server.annotate(evaluation={"accuracy": np.float32(0.5), "loss": np.nan, "grade": "good"})
    [record] = fm.Server.load(tmp_path).history
    assert (record["sizes"], record["evaluation"]) == ([0, 1], {"accuracy": 0.5, "loss": None, "grade": "good"})


@pytest.mark.parametrize("notes", [{"round": 7}, {"evaluation": 0.9}, {"metrics": {"a": "b"}}, {"thing": object()}])
def test_a_note_that_would_spoil_the_history_is_refused(notes, tmp_path):
    server = server_in(tmp_path)
    server.step(updates(1))
    before = server.history
    with pytest.raises(fm.FedmeldError, match=r"[Nn]ote"):
        server.annotate(**notes)
    assert fm.Server.load(tmp_path).history == server.history == before


@pytest.mark.filterwarnings("ignore:With .* clients a round")
def test_a_second_try_at_a_private_round_does_not_tell_how_many_were_drawn():
    server = server_in(None, "poisson(0.5), private_mean(clip=9, noise_multiplier=0, insecure_noise_seed=0)")
    names = server.select(map(str, range(7)))
    replies = [fm.Update([np.ones(2)], client=name) for name in [*names, "stranger"]]
    for _ in range(2):
        assert server.propose(replies).model[0][0] == pytest.approx(len(names) / 3.5)
    assert server._now.ledger == {(0, 0.5): 1, (0, 1): 1}


def test_a_private_history_does_not_say_why_a_round_was_skipped():
    server = server_in(None, "private_mean(clip=1)")
    server.skip("oslo did not reply")
    assert server.last_record["skipped"] == "private"


def test_nameless_replies_to_an_invitation_cost_no_privacy():
    server = server_in(None, "private_mean(clip=1)")
    server.select(["bern", "oslo"])
    with pytest.raises(fm.RoundError, match="client=name"):
        server.step([[np.ones(2)], [np.ones(2)]])
    assert (server.round, server.epsilon()) == (0, 0)


@pytest.mark.parametrize(
    "call",
    [
        lambda: server_in(None).select(10),
        lambda: server_in(None).invite("oslo"),
        lambda: server_in(None).preview(updates(1)[0]),
        lambda: server_in(None, "private_mean(1)").epsilon("1e-5"),
        lambda: server_in(None, validate=0.9),
        lambda: server_in(True),
        lambda: server_in(""),
        lambda: fm.Keep(lowest=True),
    ],
)
def test_an_argument_of_the_wrong_kind_is_named(call):
    with pytest.raises(fm.FedmeldError, match=r"takes a list|delta|validate|folder|name of a metric"):
        call()
