"""Real Flower processes on loopback."""

import sys
from pathlib import Path

import numpy as np
import pytest
from isolation import needs_ray, run_isolated

import fedmeld as fm

pytestmark = pytest.mark.slow
HERE = Path(__file__).parent


def drive(kind, folder):
    return run_isolated([sys.executable, HERE / "drive.py", kind, folder], timeout=240, cwd=folder)


@needs_ray
def test_the_example_learns_with_scaffold_in_a_simulation(tmp_path):
    log = drive("simulation", tmp_path)
    assert (tmp_path / "checkpoints").exists(), log[-6000:]
    server, sites = fm.Server.load(tmp_path / "checkpoints"), ["site-0", "site-1", "site-2"]
    assert [record["accepted"] for record in server.history] == [sites] * 6, log[-6000:]
    assert server.history[-1]["evaluation"]["accuracy"] > 0.88
    assert np.abs(server.instructions("site-0").arrays["scaffold.c"]).max() > 0
    assert "restarts its controls" not in log
    assert all("scaffold.control" in fm.Client.load(tmp_path / "state" / f"{site}.safetensors").state for site in sites)


def test_a_deployment_rejects_nan_and_resumes_exactly_after_the_server_is_killed(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(HERE / "deployed")
    from deployed_app import INITIAL, QUADRATICS, ROUNDS, training

    log = drive("deployment", tmp_path)
    assert "Resuming after round 2" in log, log[-6000:]
    assert "holds NaN or infinity" in log

    unbroken, clients = fm.Server(INITIAL, "scaffold"), {name: fm.Client(name) for name in QUADRATICS}
    for _ in range(ROUNDS):
        unbroken.select(clients)
        model = unbroken.model
        unbroken.step([one.fit(model, [0], unbroken.instructions(n), **training(n)) for n, one in clients.items()])

    server = fm.Server.load(tmp_path / "checkpoints")
    np.testing.assert_array_equal(server.model[0], unbroken.model[0])
    assert [record["metrics"]["told_round"] for record in server.history] == [1, 2, 3, 4]
    assert all(r["accepted"] == ["lima", "oslo"] and list(r["rejected"]) == ["broken"] for r in server.history)
