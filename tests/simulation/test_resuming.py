"""A simulation that another Python or an earlier release stored."""

import pytest
import torch
from torch import nn

import fedmeld as fm
from fedmeld.checkpoints.snapshot import sealed, unsealed
from fedmeld.models.roles import Roles


def factory(activation=nn.Tanh):
    def net():
        return nn.Sequential(nn.Linear(30, 4).requires_grad_(False), activation(), nn.Linear(4, 2))

    return net


def simulated(folder, rounds, model=None, strategy="client_momentum", **settings):
    settings |= {"clients": 2, "local_steps": 2, "checkpoints": folder, "resume": bool(folder)}
    return fm.simulate("breast_cancer", model=model or factory(), strategy=strategy, rounds=rounds, **settings)


def test_code_from_another_python_goes_on_only_if_it_repeats_the_last_round(tmp_path):
    simulated(tmp_path, 2)
    description = unsealed(tmp_path / "simulation.json")
    description["settings"]["model"] = "net #" + "0" * 16
    (tmp_path / "simulation.json").write_bytes(sealed(description))
    with pytest.raises(fm.CheckpointError, match="has model = "):
        simulated(tmp_path, 3)

    (tmp_path / "simulation.json").write_bytes(sealed(description | {"compiler": "cpython-311"}))
    with pytest.raises(fm.CheckpointError, match="does not repeat"):
        simulated(tmp_path, 3, factory(nn.ReLU))
    with pytest.raises(fm.CheckpointError, match="has lr = "):
        simulated(tmp_path, 3, lr=0.0500001)
    assert simulated(tmp_path, 3).final == simulated(None, 3).final


@pytest.mark.parametrize("rule", ["mean", "private_mean(1, 0)"])
def test_a_run_that_kept_frozen_parameters_as_buffers_goes_on(rule, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        roles = Roles(statistics=frozenset({"0.weight", "0.bias"}))
        patch.setattr("fedmeld.strategy.roles_of", lambda *_: roles)
        simulated(tmp_path, 2, strategy="client_momentum, " + rule.replace(")", ", freeze_buffers=True)"))
    resumed, whole = (simulated(folder, 3, strategy=f"client_momentum, {rule}") for folder in (tmp_path, None))
    assert resumed.server.layout.roles == roles
    torch.testing.assert_close(resumed.model, whole.model)
