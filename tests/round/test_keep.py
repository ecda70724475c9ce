"""The best round is chosen among values that measure the same thing."""

import numpy as np
import pytest

import fedmeld as fm
from fedmeld.checkpoints.folder import rounds_in

HELD_OUT = {2: 0.5, 4: 0.3, 6: 0.6}


def evaluated_by_the_server(round):
    return {"evaluation": {"loss": HELD_OUT[round]}} if round in HELD_OUT else {}


def as_under_flower(round):
    own = {"loss": HELD_OUT[round]} if round in HELD_OUT else None
    return {"evaluation": own, "evaluation_by_server": own} if own else {"evaluation": {"loss": 0.01}}


@pytest.mark.parametrize("notes", [evaluated_by_the_server, as_under_flower])
def test_a_value_from_the_clients_does_not_displace_the_best_evaluated_round(notes, tmp_path):
    fm.Server(np.zeros(2), checkpoints=tmp_path, keep=fm.Keep(1, lowest="loss")).close()
    for round in range(1, 8):
        with fm.Server.load(tmp_path) as server:
            server.step([fm.Update(server.model + 1, metrics={"loss": 0.1 / round})])
            server.annotate(**notes(round))
    assert rounds_in(tmp_path) == [4, 7]


def test_a_client_cannot_report_the_servers_own_score(tmp_path):
    scores = {1: 0.9, 2: np.nan, 3: 0.1, 4: 0.1}
    keep = fm.Keep(1, highest="score")
    with fm.Server(np.zeros(1), checkpoints=tmp_path, keep=keep, validate=lambda w: scores[round(w[0])]) as server:
        for _ in scores:
            server.step([fm.Update(server.model + 1, metrics={"score": 99})])
    assert rounds_in(tmp_path) == [1, 4]
