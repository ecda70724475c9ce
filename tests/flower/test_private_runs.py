"""Budgets, subclasses and limits on participation, in private runs of both interfaces."""

from functools import partial

import numpy as np
import pytest
from federation import Messages, Node, assert_close, initial, nodes
from test_runs import flat, meld, overriding

import fedmeld as fm

pytestmark = pytest.mark.filterwarnings("ignore:With .* clients a round")
PRIVATE, BUDGET = "private_mean(1, 1)", "private_mean(1, epsilon=1, rounds=2, release_metrics=True)"


def ignoring_the_budget(face):
    """A subclass that chooses its clients as Flower's own strategy does."""
    return type("Mine", (face.ours.MeldStrategy,), {face.configure: getattr(face.flowers.FedAvg, face.configure)})


@pytest.mark.parametrize("kind", [lambda face: face.ours.MeldStrategy, ignoring_the_budget])
def test_a_spent_budget_ends_the_run_with_its_result_and_survives_a_restart(face, kind, tmp_path, caplog):
    make, evaluated = partial(kind(face), BUDGET, checkpoints=tmp_path, resume=True), []
    outcome = face.run(make, initial(), clients := nodes(), 6, lambda round, _: evaluated.append(round) or 0.0)
    assert (list(outcome.training), list(outcome.losses), evaluated) == ([1, 2], [1, 2], [0, 1, 2])
    assert (len(clients[0].got) <= 3, caplog.text.count("The run ends after round 2")) == (True, 1)
    again, server = face.run(make, initial(), nodes(), 6), fm.Server.load(tmp_path)
    assert (len(server.history), server.epsilon() <= 1) == (2, True)
    for model in outcome.model, again.model:
        assert_close(model, list(flat(server.model)), 0)
    with pytest.raises(fm.BudgetError):  # a new run from that model has nothing to spend, and so no result
        face.run(meld(face, BUDGET, checkpoints=tmp_path), outcome.model, nodes(), 1)


def halving(face):
    def halve(inherited, *given):
        model, metrics = inherited(*given)
        return face.model([tensor / 2 for tensor in face.arrays(model)]), metrics

    return overriding(face, face.ours.MeldStrategy, "aggregate", halve)


def choosing(face):
    def choose(inherited, round, replies, *rest):
        return inherited(round, replies[:2], *rest)

    return overriding(face, face.ours.MeldStrategy, "aggregate", choose)


def editing(face):
    def edit(inherited, round, replies, *rest):
        if face is Messages:
            replies[0].content["arrays"]["0"] = replies[1].content["arrays"]["0"]
        else:
            replies[0][1].parameters.tensors[0] = replies[1][1].parameters.tensors[0]
        return inherited(round, replies, *rest)

    return overriding(face, face.ours.MeldStrategy, "aggregate", edit)


def sending_another(face):
    def configure(inherited, round, _, *rest):
        return inherited(round, face.model([tensor + 1 for tensor in initial()]), *rest)

    return overriding(face, face.ours.MeldStrategy, "configure", configure)


@pytest.mark.parametrize("kind", [halving, choosing, editing, sending_another])
def test_a_subclass_that_changes_the_replies_or_the_model_must_say_whether_epsilon_holds(face, kind, tmp_path):
    def epsilon(**word):
        face.run(partial(kind(face), PRIVATE, checkpoints=tmp_path, **word), initial(), nodes(), 1)
        return fm.Server.load(tmp_path).epsilon()

    with pytest.raises(fm.StrategyError, match="keeps_privacy=True"):
        epsilon()
    assert epsilon(keeps_privacy=False) == np.inf
    tmp_path /= "other"
    assert epsilon(keeps_privacy=True) == pytest.approx(4.377, abs=1e-3)


def test_a_subclass_that_only_looks_need_say_nothing(face):
    def look(inherited, round, replies, *rest):
        model, metrics = inherited(round, replies[::-1], *rest)
        return face.model(face.arrays(model)), metrics

    outcome = face.run(
        partial(overriding(face, face.ours.MeldStrategy, "aggregate", look), PRIVATE), initial(), nodes(), 2
    )
    assert outcome.training[2]["epsilon"] == pytest.approx(6.57, abs=1e-2)


@pytest.mark.parametrize("named", [False, True])
def test_correlated_noise_keeps_its_limits_through_empty_rounds_and_a_restart(face, named, tmp_path):
    text = "private_mean(9, 0, noise='blt', rounds=9, min_separation=3)"
    for rounds, first_id in (2, 1), (7, 11 if named else 1):
        clients = [Node(first_id + k, lambda model, _: [model[0] + 1], name=f"site{k}" * named) for k in range(2)]
        outcome = face.run(meld(face, text, checkpoints=tmp_path, resume=True), [np.zeros(1)], clients, rounds)
    assert outcome.model[0] == 3
    assert [next(iter(flat(fm.Server.load(tmp_path, k).model)))[0] for k in range(1, 8)] == [1, 1, 1, 2, 2, 2, 3]
