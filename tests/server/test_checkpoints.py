import json
import os
import shutil
from collections import OrderedDict

import numpy as np
import pytest
import safetensors.torch
import torch

import fedmeld as fm
from fedmeld.checkpoints.folder import rounds_in
from fedmeld.checkpoints.snapshot import sealed, unsealed


def advance(server, *losses):
    for loss in losses:
        server.step([fm.Update(server.model + 1, client="oslo", metrics={"loss": loss})])
    return server


def started(folder, rounds=3, **options):
    return advance(fm.Server(np.zeros(5000), "momentum(beta=0)", checkpoints=folder, **options), *[1] * rounds)


def test_a_round_is_a_plain_file_and_loads_in_its_container(tmp_path):
    net = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2)).bfloat16()
    server = fm.Server(net, "adam", checkpoints=tmp_path)
    server.step([{name: tensor + 1 for name, tensor in server.model.items()}])
    loaded = fm.Server.load(tmp_path)
    assert (type(loaded.model), list(loaded.model)) == (OrderedDict, list(net.state_dict()))
    for model in (loaded.model, safetensors.torch.load_file(tmp_path / "round-000001/model.safetensors")):
        torch.testing.assert_close(dict(model), dict(server.model), rtol=0, atol=0)
    for each in (loaded, server):  # the master copy came too
        each.close()
        for _ in range(3):
            each.step([{name: tensor + 1 for name, tensor in each.model.items()}])
    torch.testing.assert_close(loaded.model, server.model, rtol=0, atol=0)
    metadata = json.loads((tmp_path / "round-000001/metadata.json").read_text())
    assert (metadata["format"], metadata["round"], metadata["parameters"]) == (2, 1, 17)
    assert "tau=0.001" in metadata["strategy"]


def test_starting_afresh_or_saving_over_another_run_is_refused(tmp_path):
    started(tmp_path)
    with pytest.raises(fm.CheckpointError, match="already holds a run"):
        started(tmp_path)
    with pytest.raises(fm.CheckpointError, match="already holds a run"):
        fm.Server([0.0]).save(tmp_path)
    assert fm.Server.load(tmp_path).round == 3


def test_save_and_load_in_turn(tmp_path):
    server = advance(fm.Server(np.zeros(2)), 5, 6)
    server.save(tmp_path)
    server.save(tmp_path)
    advance(server, 7).save(tmp_path)
    server = advance(fm.Server.load(tmp_path), 8)
    server.save(tmp_path)
    assert [record["metrics"]["loss"] for record in fm.Server.load(tmp_path).history] == [5, 6, 7, 8]
    assert (rounds_in(tmp_path), list(tmp_path.glob("replaced*"))) == ([2, 3, 4], [])


def test_keep_the_last_and_the_best_across_a_resume(tmp_path):
    advance(fm.Server(np.zeros(2), checkpoints=tmp_path, keep=fm.Keep(2, lowest="loss")), 5, 1, 4, 3, 2)
    assert rounds_in(tmp_path) == [2, 4, 5]
    server = advance(fm.Server.load(tmp_path), 9)
    assert rounds_in(tmp_path) == [2, 5, 6]
    assert len(advance(server, 0).history) == 7
    assert rounds_in(tmp_path) == [6, 7]


def test_nothing_is_deleted_while_the_best_is_unknown(tmp_path):
    with pytest.warns(fm.FedmeldWarning, match="'acc'"):
        started(tmp_path, keep=fm.Keep(1, highest="acc"))
    assert rounds_in(tmp_path) == [0, 1, 2, 3]


def test_redone_rounds_are_moved_aside(tmp_path):
    started(tmp_path)
    advance(fm.Server.load(tmp_path, 1), 7)
    [aside] = tmp_path.glob("replaced-*")
    assert (rounds_in(tmp_path), fm.Server.load(aside).round) == ([0, 1, 2], 3)
    assert [record["metrics"]["loss"] for record in fm.Server.load(tmp_path).history] == [1, 7]


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[content.find(b'"round": ') + 9 if path.suffix == ".json" else -9] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("damage", [flip_a_bit, os.remove, lambda path: os.truncate(path, 90)])
@pytest.mark.parametrize("name", ["model.safetensors", "state.safetensors", "metadata.json"])
def test_a_damaged_newest_round_is_never_loaded(name, damage, tmp_path):
    started(tmp_path)
    damage(tmp_path / "round-000003" / name)
    with pytest.raises(fm.CheckpointError, match=name):
        fm.Server.load(tmp_path, 3)
    with pytest.warns(fm.FedmeldWarning, match="Using round 2"):
        advance(fm.Server.load(tmp_path), 1)
    assert (fm.Server.load(tmp_path).model == 3).all()


def test_a_damaged_history_does_not_cost_the_model(tmp_path):
    started(tmp_path)
    os.truncate(tmp_path / "history.jsonl", (tmp_path / "history.jsonl").stat().st_size - 20)
    with pytest.warns(fm.FedmeldWarning, match="lacks 1 of 3"):
        assert [record["round"] for record in advance(fm.Server.load(tmp_path), 1).history] == [1, 2, 4]


def test_a_newer_format_is_refused_not_skipped(tmp_path):
    started(tmp_path)
    path = tmp_path / "round-000003/metadata.json"
    path.write_bytes(sealed(unsealed(path) | {"format": 3}))
    with pytest.raises(fm.CheckpointError, match="Upgrade"):
        fm.Server.load(tmp_path)


def test_a_failed_write_is_an_error_and_can_be_retried(tmp_path):
    resource = pytest.importorskip("resource", reason="limits the size of files as POSIX does")
    server, limits = started(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(fm.CheckpointError, match="Cannot write"):
            advance(server, 1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (server.round, rounds_in(tmp_path), list(tmp_path.glob("*.partial"))) == (3, [0, 1, 2, 3], [])
    advance(server, 1)
    assert (fm.Server.load(tmp_path).model == 4).all()


def test_a_deleted_folder_is_an_error_and_save_restores_it(tmp_path):
    server = started(tmp_path / "run")
    shutil.rmtree(tmp_path / "run")
    with pytest.raises(fm.CheckpointError, match="deleted"):
        advance(server, 1)
    server.save(tmp_path / "run")
    advance(server, 1)
    assert (rounds_in(tmp_path / "run"), len(fm.Server.load(tmp_path / "run").history)) == ([3, 4], 4)


def test_two_servers_in_one_process_cannot_both_write(tmp_path):
    first = started(tmp_path)
    stale, second = fm.Server.load(tmp_path), fm.Server.load(tmp_path)
    advance(second, 2)
    with pytest.raises(fm.CheckpointError, match="taken over"):
        advance(first, 3)
    with pytest.raises(fm.CheckpointError, match="since this one was loaded"):
        advance(stale, 4)
    assert fm.Server.load(tmp_path).history[-1]["metrics"] == {"loss": 2}


@pytest.mark.slow
def test_a_second_process_can_read_but_not_write(tmp_path, python):
    script = (
        "import fedmeld as fm\ns = fm.Server.load('run')\n"
        "try: print(s.step([s.model]).round)\nexcept fm.CheckpointError as e: print(e)"
    )
    with started(tmp_path / "run") as server:
        assert "one writer at a time" in python(script)
        advance(server, 1)
    assert python(script) == "5"


# Forked from one warm process, so that each kill costs milliseconds and lands among the writes.
KILLED = """
import os, random, select, signal, sys, time, warnings, numpy as np, fedmeld as fm
warnings.simplefilter("error", fm.FedmeldWarning)
strategy = "private_mean(clip=1e9, noise_multiplier=0), momentum(beta=0)"
fm.Server(np.zeros(9), strategy).step([np.ones(9)])
fm.Server(np.zeros(100_000), strategy, checkpoints="run", keep=3).close()
random.seed(0)
finished = interrupted = 0
for _ in range(int(sys.argv[1])):
    reader, writer = os.pipe()
    if not (child := os.fork()):
        server = fm.Server.load("run")
        while True:
            os.write(writer, b"%d " % server.step([server.model + 1]).round)
    os.close(writer)
    select.select([reader], [], [], 30)  # one round first, however slow the machine
    time.sleep(random.uniform(0, 0.05))
    os.kill(child, signal.SIGKILL)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
    with os.fdopen(reader) as pipe:
        finished = max([finished, *map(int, pipe.read().split())])
    interrupted += any(name.endswith(".partial") for name in os.listdir("run"))
    server = fm.Server.load("run")
    assert finished <= server.round <= finished + 1 and (server.model == server.round).all()
    assert len(server.history) == server.round <= sum(server._now.ledger.values())
    finished = server.round
print(finished, interrupted)
"""


@pytest.mark.slow
def test_kills_lose_no_finished_round(python):
    rounds, interrupted_writes = map(int, python(KILLED, os.environ.get("KILLS", 40)).split())
    print(f"{rounds} rounds; {interrupted_writes} kills left a write unfinished")
    assert rounds > 0 < interrupted_writes


def test_inspect(fedmeld, tmp_path):
    server = started(tmp_path / "run")
    server.step([fm.Update(server.model, client="oslo"), fm.Update([1.0], client="[bold]bern\n")])
    code, out, _ = fedmeld("inspect", "run")
    assert (code, "parameters   5,000" in out, "[bold]bern\\n: tensor 'array' has shape" in out) == (0, True, True)
    assert json.loads(fedmeld("inspect", "run", "--json")[1])["checkpoints"] == [0, 1, 2, 3, 4]
    assert "holds no checkpoint" in fedmeld("inspect", "elsewhere")[2]


@pytest.mark.parametrize("name", ["run.json", "history.jsonl"])
def test_a_users_own_file_is_never_overwritten(name, tmp_path):
    (tmp_path / name).write_text('{"mine": 1}')
    with pytest.raises(fm.CheckpointError, match="would overwrite"):
        started(tmp_path)
    started(tmp_path, existing="move")
    assert [path.read_text() for path in tmp_path.glob(f"previous-*/{name}")] == ['{"mine": 1}']


def test_a_lost_history_does_not_cost_the_best_round(tmp_path):
    advance(fm.Server(np.zeros(2), checkpoints=tmp_path, keep=fm.Keep(1, lowest="loss")), 1, 5, 6)
    (tmp_path / "history.jsonl").unlink()
    with pytest.warns(fm.FedmeldWarning, match="lacks 3"):
        advance(fm.Server.load(tmp_path), 7, 8)
    assert rounds_in(tmp_path) == [1, 3, 4, 5]


def test_keys_of_every_kind_come_back(tmp_path):
    model = {("dense", "kernel"): np.ones(2), 3: {"a": np.ones(1)}}
    fm.Server(model, checkpoints=tmp_path)
    assert list(fm.Server.load(tmp_path).model) == list(model)


def test_a_resumed_run_takes_the_container_that_it_is_given(tmp_path):
    fm.Server({"w": np.zeros(2)}, checkpoints=tmp_path).step([{"w": np.ones(2)}])
    server = fm.Server({"w": torch.zeros(2).double()}, checkpoints=tmp_path, existing="resume")
    assert torch.equal(server.model["w"], torch.ones(2).double())


@pytest.mark.parametrize("strategy", ["mean", "median", "krum", "geometric_median", "robust"])
def test_extreme_updates_leave_a_history_that_reads_back(strategy, tmp_path):
    server = fm.Server(np.zeros(2), strategy, checkpoints=tmp_path)
    values = [1e-300, 0, 1, 2, 3, 4, 5, 1e150, 1e300]
    server.step([fm.Update(np.full(2, 1.0 * v), client=f"\ud800{v}", metrics={"m": v}) for v in values])
    assert fm.Server.load(tmp_path).history == server.history
