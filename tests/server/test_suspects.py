"""Who is named, why and since when, and what `ban` does about it."""

import json

import numpy as np
import pytest

import fedmeld as fm
from fedmeld.checkpoints.overview import overview
from fedmeld.round.evidence import Evidence

SIZE = 700
DRIFT = np.random.default_rng(0).standard_t(3, SIZE) * 0.01
CONDUCT = {
    "long": lambda delta, rng: 30 * delta,
    "idle": lambda delta, rng: 0 * delta,
    "reversed": lambda delta, rng: -delta,
    "random": lambda delta, rng: delta.std() * rng.normal(size=SIZE),
    "flawed": lambda delta, rng: np.nan * delta,
    "silent": lambda delta, rng: None,
}


def updates(server, kind=None, bad=("3",), since=6, count=10, whole=False):
    for name in map(str, range(count)):
        rng = np.random.default_rng([server.round, int(name)])
        delta = DRIFT * rng.normal(1, 0.7, SIZE)
        delta = CONDUCT[kind](delta, rng) if name in bad and kind and server.round + 1 >= since else delta
        if delta is not None:
            yield fm.Update(server.model + delta, client=name) if whole else fm.Update(delta=delta, client=name)


def served(strategy="mean", rounds=14, server=None, arrange=list, **conduct):
    server = server or fm.Server(np.ones(SIZE), strategy)
    for _ in range(rounds):
        server.step(arrange(updates(server, **conduct)))
    return server


def found(server):
    return {name: (suspect.kind, suspect.since) for name, suspect in server.suspects.items()}


@pytest.mark.parametrize("kind", CONDUCT)
def test_each_misconduct_is_named_with_its_first_round(kind, caplog):
    assert found(served(kind=kind)) == {"3": (kind, 6)}
    assert "suspect '3': since round 6" in caplog.text
    assert found(served(kind=kind, since=1, arrange=iter, whole=True)) == ({} if kind == "silent" else {"3": (kind, 1)})


def test_a_generator_gives_the_figures_of_a_list_also_in_panels():
    listed, streamed = (served(rounds=4, kind="reversed", since=1, count=150, arrange=way) for way in (list, iter))
    assert listed.last_record["signs"] == streamed.last_record["signs"]
    assert found(listed) == {"3": ("reversed", 1)}


def test_being_left_out_is_no_evidence():
    class Picky(fm.Filter):
        def apply(self, cohort, context):
            return context.reject(cohort, {"3": "tensor 'w' is not to my taste"})

    assert served(fm.Strategy(Picky(), "krum")).suspects == {}


@pytest.mark.parametrize("count", [3, 5, 20])
@pytest.mark.parametrize("rate", [1, 0.3])
def test_honest_clients_who_balance_one_another_are_not_named(count, rate, rng):
    server, aims = fm.Server(np.zeros(SIZE), "ban"), rng.normal(1, 1, (count, SIZE))
    for _ in range(25):
        server.step([fm.Update(delta=rate * (aim - server.model), client=k) for k, aim in enumerate(aims)])
    assert server.suspects == {}


def test_a_large_site_may_move_further():
    server = fm.Server(np.ones(SIZE))
    for _ in range(10):
        server.step(
            [
                fm.Update(delta=u.delta, client=u.client, weight=1 + 39 * (u.client == "3"))
                for u in updates(server, "long", since=1)
            ]
        )
    assert server.suspects == {}


@pytest.mark.parametrize("invites", [True, False])
def test_silence_counts_only_where_the_client_was_expected(invites, rng):
    server = fm.Server(np.ones(SIZE))
    for round in range(40):
        chosen = (
            [str(k) for k in range(10) if k != (3 if round > 5 else 4)]
            if invites
            else rng.permutation(10)[:5].astype(str)
        )
        if invites:
            server.invite(chosen)
        server.step(
            [update for update in updates(server) if update.client in chosen and (update.client != "7" or not invites)]
        )
    assert found(server) == ({"7": ("silent", 1)} if invites else {})
    server.step(updates(server))
    assert server.suspects == {}


@pytest.mark.filterwarnings("ignore:With .* clients a round")
def test_privacy_names_nobody_and_cannot_ban():
    server = served("private_mean(1, insecure_noise_seed=0)", kind="long")
    assert server.suspects == {}
    assert not {"signs", "silent"} & server.last_record.keys()
    with pytest.raises(fm.StrategyError, match="ban"):
        fm.Strategy("ban, private_mean(1)")


def test_a_ban_and_its_lifting_survive_a_resume(tmp_path, fedmeld):
    whole = served("ban, mean", 12, kind="reversed")
    assert (whole.suspects["3"].since, whole.suspects["3"].banned) == (6, 11)
    served(rounds=8, kind="reversed", server=fm.Server(np.ones(SIZE), "ban, mean", checkpoints="run")).close()
    with served(rounds=4, kind="reversed", server=fm.Server.load("run")) as server:
        assert (server.suspects, server.model.tobytes()) == (whole.suspects, whole.model.tobytes())
        assert "banned: since round 6" in server.step(updates(server)).rejected["3"]
    for command in "inspect", "report":
        assert f"3: {whole.suspects['3']}" in fedmeld(command, "run")[1]
    with fm.Server.load("run") as server:
        server.lift("3")
        with pytest.raises(fm.InvalidValueError, match="no suspect"):
            server.lift("3")
    assert overview(tmp_path / "run")["suspects"] == {}
    with fm.Server.load("run") as server:
        assert "3" in server.step(updates(server)).accepted
        assert found(served(server=server, kind="long", rounds=3)) == {"3": ("long", 15)}


@pytest.mark.parametrize(("strategy", "kind"), [("ban(spare=[3])", "long"), ("ban", "idle")])
def test_who_is_not_banned(strategy, kind):
    server = served(strategy, kind=kind)
    assert (server.suspects["3"].banned, server.last_record["rejected"]) == (None, {})


def test_sending_under_anothers_name_does_not_get_it_banned():
    server = fm.Server(np.ones(SIZE), "ban, median")
    for _ in range(12):
        server.step([fm.Update(delta=-100 * DRIFT, client="3"), *updates(server)])
    assert "3" in server.last_record["accepted"]


@pytest.mark.parametrize(("strategy", "options"), [("ban, krum(f=3)", {}), ("ban, mean", {"min_updates": 9})])
def test_bans_do_not_stall_a_run(strategy, options):
    server = served(server=fm.Server(np.ones(SIZE), strategy, **options), kind="long", bad="0123")
    before = server.model
    server.step(updates(server, "long", "0123"))
    assert set(server.suspects) == set("0123")
    assert 0.5 < (server.model - before) @ DRIFT / (DRIFT @ DRIFT) < 1.5


def test_a_round_of_banned_clients_alone_leaves_the_model():
    server = served("ban", kind="long")
    before = server.model
    server.step([fm.Update(delta=DRIFT, client="3")])
    assert np.array_equal(server.model, before)


def test_a_history_in_format_1_tells_what_it_can():
    rejected = {"nan": "tensor 'w' holds NaN or infinity", "gated": "its score 0.1 is over 0.1 below the model's"}
    history = []
    for round in range(1, 20):
        norms = dict.fromkeys("abcdefg"[: 7 - (round > 4)], 1.0) | {"a": 50.0 if round > 8 else 1.0}
        history.append({"round": round, "accepted": list(norms), "norms": norms, "rejected": rejected})
    assert found(Evidence(history)) == {"nan": ("flawed", 1), "g": ("silent", 5), "a": ("long", 9)}


def test_damaged_figures_are_not_read(tmp_path):
    served(rounds=2).save(tmp_path)
    first, second = map(json.loads, (tmp_path / "history.jsonl").read_text().splitlines())
    second["signs"]["3"][-1] = "no sketch"
    (tmp_path / "history.jsonl").write_text(f"{json.dumps(first)}\n{json.dumps(second)}\n")
    with pytest.warns(fm.FedmeldWarning, match="damaged"):
        assert fm.Server.load(tmp_path).suspects == {}
