"""Everything that a release stores, made and continued through public names alone.

Each scenario takes a folder and the number of rounds to reach, begins or resumes there, and gives what it finds as
JSON. Run this file under a release to write its fixtures: `python tests/stored/scenarios.py format-1`. That stops each
scenario at `STORED` rounds, and records what the same release gives when it goes on to `LATER`.
"""

import json
import os
import shutil
import sys
import tempfile
import warnings
from contextlib import chdir
from functools import partial
from pathlib import Path

import numpy as np

import fedmeld as fm

FIXTURES = Path(__file__).parents[1] / "fixtures"
STORED, LATER = 2, 4
QUADRATICS = {"oslo": (1.0, 0.0), "lima": (3.0, 4.0)}


def plain(model):
    return {name: np.asarray(tensor.tolist()).tolist() for name, tensor in model.items()}


def without_times(history):
    return [{key: value for key, value in record.items() if key not in ("time", "seconds")} for record in history]


def training(name):
    curvature, minimum = QUADRATICS[name]

    def gradient(model, _):
        return {key: curvature * (tensor - minimum) for key, tensor in model.items()}

    return {"gradient": gradient, "local_steps": 5, "lr": 0.05}


def private(folder, rounds):
    """Its noise cannot repeat, so only the stored round's model is compared."""
    strategy = "poisson(rate=0.5), private_mean(clip=1, noise_multiplier=2, quantile=0.5), momentum"
    phones = [f"phone{k}" for k in range(100)]
    with fm.Server({"w": np.zeros(3)}, strategy, population=100, checkpoints=folder, existing="resume") as server:
        found = {"model": plain(server.model), "history": without_times(server.history), "before": server.epsilon()}
        while server.round < rounds:
            server.step([fm.Update({"w": server.model["w"] + 0.1}, client=name) for name in server.select(phones)])
        return found | {"after": server.epsilon(), "round": server.round}


def simulation(folder, rounds):
    settings = {"model": "linear", "clients": 4, "sample": 3, "attack": "sign_flip", "attackers": 1}
    strategy = "client_momentum, fine_tune, median, adam"
    run = fm.simulate("breast_cancer", strategy=strategy, rounds=rounds, checkpoints=folder, resume=True, **settings)
    return {"model": plain(run.model), "final": run.final, "accepted": [record["accepted"] for record in run.history]}


def clients(folder, rounds):
    start, strategy = {"body.w": np.zeros(2), "head.w": np.ones(1)}, "scaffold, personal(1), ditto"
    paths = {name: folder / f"{name}.safetensors" for name in QUADRATICS}
    sites = [fm.Client.load(path) if path.exists() else fm.Client(name) for name, path in paths.items()]
    with fm.Server(start, strategy, checkpoints=folder / "run", existing="resume") as server:

        def each(method):
            return [method(s, server.model, [0], server.instructions(s.name), **training(s.name)) for s in sites]

        while server.round < rounds:
            server.step(each(fm.Client.fit))
        for site in sites:
            site.save(paths[site.name])
        return {"model": plain(server.model), "own": list(map(plain, each(fm.Client.personalise)))}


def flower(folder, rounds):
    from federation import Messages, SiteNode

    def node(id, name):
        def own_head(site):
            return float(site.personalise(site.model, [0], **training(name))["1"][0])

        return SiteNode(id, name, lambda site: site.fit(site.model, [0], **training(name)), own_head, folder / "sites")

    make = partial(Messages.ours.MeldStrategy, "scaffold, personal([1])", checkpoints=folder / "run", resume=True)
    nodes = [node(id, name) for id, name in enumerate(QUADRATICS, 1)]
    outcome = Messages.run(make, [np.zeros(2), np.ones(1)], nodes, rounds)
    return {"model": [tensor.tolist() for tensor in outcome.model], "own": outcome.losses[rounds]}


def module(folder, rounds):
    """A tensor of every role, under steps whose state is as long as the trained ones. A run keeps its roles."""
    import torch
    from torch import nn

    net = nn.ModuleDict({name: nn.Linear(2, 2, bias=False) for name in ("fixed", "first", "tied")})
    net["fc"] = nn.ModuleDict({"lora_A": nn.Linear(2, 1, bias=False), "lora_B": nn.Linear(1, 2, bias=False)})
    net.update({"norm": nn.BatchNorm1d(2), "slope": nn.PReLU(), "narrow": nn.Linear(2, 1).half()})
    net["objective"] = nn.CrossEntropyLoss(torch.ones(2))
    net.fixed.requires_grad_(False)
    net.tied.weight = net.first.weight
    for tensor in net.parameters():
        nn.init.ones_(tensor)
    with fm.Server(net, "personal(1), momentum(beta=0.5)", checkpoints=folder, existing="resume") as server:
        while server.round < rounds:
            server.step([{name: tensor + by for name, tensor in server.model.items()} for by in (1, 2)])
        return plain(server.model)


def comparison(folder, rounds):
    """It goes on by gaining a seed."""
    before = fm.Comparison.load(folder) if folder.exists() else None
    grid = {"strategies": ["mean", "median"], "attacks": ["ipm(10)"], "partitions": ["iid"], "seeds": rounds // 2}
    after = fm.compare("breast_cancer", model="linear", clients=5, rounds=2, output=folder, jobs=1, **grid)
    return [
        {"use": found.recommendation, "baselines": found.baselines, "tests": [cell["test"] for cell in found.cells]}
        for found in (before, after)
        if found
    ]


SCENARIOS = private, simulation, clients, flower, module, comparison


def write(format):
    expected = {}
    for scenario in SCENARIOS:
        folder = Path(f"{format}-{scenario.__name__}")
        scenario(folder, STORED)
        for lock in folder.rglob(".lock"):
            lock.unlink()
        with tempfile.TemporaryDirectory() as scratch:
            expected[scenario.__name__] = scenario(shutil.copytree(folder, Path(scratch, "copy")), LATER)
    Path(f"{format}-expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")
    sys.path.append(str(FIXTURES.parent / "flower"))
    with chdir(FIXTURES), warnings.catch_warnings(action="ignore"):
        write(sys.argv[1])
