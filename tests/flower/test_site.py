"""`Site`, the clients' half, through both interfaces."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from federation import Classic, Messages, SiteNode, assert_close
from flwr.app import Context, RecordDict
from torch import nn

import fedmeld as fm
from fedmeld.client import ledger
from fedmeld.flower.client import Site

QUADRATICS = {"oslo": (1.0, 0.0), "lima": (3.0, 4.0)}
"""Curvatures and minima. Their sum is least at 3."""


def training(name):
    curvature, minimum = QUADRATICS[name]

    def gradient(model, _):
        if isinstance(model, dict):
            return {key: curvature * (tensor - minimum) for key, tensor in model.items()}
        return [curvature * (tensor - minimum) for tensor in model]

    return {"gradient": gradient, "local_steps": 10 + 5 * (name == "lima"), "lr": 0.05}


def sites(first_id=1, folder=None, named=True):
    def node(id, name):
        def judge(site):
            own = site.personalise(site.model, [0], **training(name))
            return float((list(own.values()) if isinstance(own, dict) else own)[1][0])

        return SiteNode(
            id, name if named else None, lambda site: site.fit(site.model, [0], **training(name)), judge, folder
        )

    return [node(id, name) for id, name in enumerate(QUADRATICS, first_id)]


def start():
    return [np.zeros(2), np.ones(1)]


@pytest.mark.parametrize(
    "text",
    ["mean", "fedprox(0.5)", "scaffold", "fednova", "per_fedavg", "personal([1])", "scaffold, personal([1])", "ditto"],
)
def test_it_equals_client_and_server_without_flower(face, text, caplog):
    server, clients = fm.Server(start(), text), [fm.Client(name) for name in QUADRATICS]
    for _ in range(3):
        server.step(
            [one.fit(server.model, [0], server.instructions(one.name), **training(one.name)) for one in clients]
        )
    own = [one.personalise(server.model, [0], server.instructions(one.name), **training(one.name)) for one in clients]
    outcome = face.run(partial(face.ours.MeldStrategy, text), start(), sites(), 3)
    assert_close(outcome.model, server.model, 0)
    assert outcome.losses[3] == pytest.approx(np.mean([model[1][0] for model in own]))
    assert "must run on the clients" not in caplog.text


def test_it_takes_mu_from_flowers_own_fedprox(face):
    theirs, ours = (
        face.run(partial(m.FedProx, proximal_mu=0.5), start(), sites(), 2) for m in (face.flowers, face.ours)
    )
    assert_close(theirs.model, ours.model)


@pytest.mark.parametrize("text", ["scaffold", "personal([1])"])
def test_state_on_disk_survives_a_new_run(face, text, tmp_path):
    make = partial(face.ours.MeldStrategy, text, checkpoints=tmp_path / "run", resume=True)
    face.run(make, start(), sites(folder=tmp_path), 2)
    resumed = face.run(make, start(), sites(folder=tmp_path), 4)
    unbroken = face.run(partial(face.ours.MeldStrategy, text), start(), sites(), 4)
    assert_close(resumed.model, unbroken.model, 0)
    assert resumed.losses[4] == unbroken.losses[4]


@pytest.mark.parametrize("text", ["scaffold", "mean"])
def test_a_fresh_run_ignores_the_controls_that_another_left_on_disk(text, tmp_path):
    make = partial(Messages.ours.MeldStrategy, text)
    Messages.run(partial(Messages.ours.MeldStrategy, "scaffold"), start(), sites(folder=tmp_path), 2)
    again, clean = (Messages.run(make, start(), sites(folder=folder), 2) for folder in (tmp_path, None))
    assert_close(again.model, clean.model, 0)


@pytest.mark.slow
@pytest.mark.parametrize("first_id", [1, 2, 11])
@pytest.mark.parametrize(("named", "on_disk"), [(True, True), (True, False), (False, False)])
def test_scaffold_is_unbiased_after_a_restart(face, tmp_path, first_id, named, on_disk):
    make = partial(face.ours.MeldStrategy, "scaffold", checkpoints=tmp_path / "run", keep=1, fraction_evaluate=0.0)
    folder = tmp_path if on_disk else None
    face.run(make, start(), sites(1, folder, named), 2)
    outcome = face.run(partial(make, resume=True), start(), sites(first_id, folder, named), 25)
    assert outcome.model[0] == pytest.approx(3, abs=1e-3)


def test_scaffold_forgets_a_site_that_did_not_come_back(tmp_path):
    make = partial(Messages.ours.MeldStrategy, "scaffold", 1.0, 0.0, 1, 1, 1, checkpoints=tmp_path / "run", resume=True)
    Messages.run(make, start(), sites(folder=tmp_path), 2)
    assert Messages.run(make, start(), sites(folder=tmp_path)[1:], 12).model[0] == pytest.approx(4, abs=1e-6)


def test_a_name_cannot_leave_the_folder(face, tmp_path):
    clients = sites(folder=tmp_path / "state")
    clients[0].context.node_config["name"] = "../oslo"
    face.run(partial(face.ours.MeldStrategy, "scaffold"), start(), clients, 1)
    assert sorted(path.parent.name for path in tmp_path.rglob("*.safetensors")) == ["state", "state"]


@pytest.mark.slow
@pytest.mark.parametrize("text", ["mean", "scaffold", "personal('norm')"])
@pytest.mark.parametrize("named", [False, True])
def test_a_torch_module_trains_alike_in_our_loop_and_the_users(face, text, named):
    torch = pytest.importorskip("torch")

    def network():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 2))

    def batches(seed):
        inputs = torch.randn(3, 8, 3, generator=torch.Generator().manual_seed(seed))
        return [(x, (x[:, 0] > 0).long()) for x in inputs]

    def ours(seed, site):
        return site.fit(network(), batches(seed), lr=0.1)

    def users(seed, site):
        net = network()
        with site.correcting(net, optimizer := torch.optim.SGD(net.parameters(), 0.1), weight=24) as done:
            for inputs, targets in batches(seed):
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(net(inputs), targets).backward()
                optimizer.step()
        return done.update

    model = {name: tensor.numpy() for name, tensor in network().state_dict().items()}
    model = model if named and face is not Classic else list(model.values())
    first, second = (
        face.run(partial(face.ours.MeldStrategy, text), model, [SiteNode(k, None, partial(loop, k)) for k in (1, 2)], 3)
        for loop in (ours, users)
    )
    assert_close(first.model, second.model, 1e-5)
    assert first.training[3]["train_loss"] < first.training[1]["train_loss"]


@pytest.mark.slow
def test_the_import_is_light_and_a_missing_flower_is_named(python):
    assert python("import sys, fedmeld.flower.client; print({'numba', 'torch', 'scipy'} & set(sys.modules))") == "set()"
    script = (
        "import sys; sys.modules['flwr'] = None\ntry: import fedmeld.flower.server\nexcept ImportError as e: print(e)"
    )
    assert "pip install 'flwr" in python(script)


class PrivateNode(SiteNode):
    def __init__(self, id, name, folder, judge=lambda site: site.epsilon(), **keywords):
        def train(site):
            return site.fit(site.model, list(np.zeros((4, 5))), gradient=lambda model, _: site.model)

        super().__init__(id, name, train, judge, folder)
        self.keywords = keywords

    def _site(self, *received):
        return Site(self.context, *received, folder=self.folder, **self.keywords)


def spent(folder, name="oslo"):
    return ledger.read(fm.Client.load(folder / f"{name}.safetensors").state)


def test_a_private_site_keeps_its_noise_and_its_ledger_whatever_the_server_runs(face, tmp_path):
    pytest.importorskip("dp_accounting")
    for id, make in enumerate((face.flowers.FedAvg, partial(face.ours.MeldStrategy, "dp_sgd(1, 0), scaffold"))):
        own = {"privacy": "dp_sgd(1, 20)", "release_metrics": True}
        nodes = [PrivateNode(10 * id + k, name, tmp_path, **own) for k, name in enumerate(QUADRATICS, 1)]
        outcome = face.run(make, start(), nodes, 2)
        assert np.abs(outcome.model[0]).max() > 1e-4
    assert spent(tmp_path) == {(20, 1 / 4): 16}
    assert outcome.losses[2] == pytest.approx(fm.Client.load(tmp_path / "oslo.safetensors").epsilon())


def classic_site(folder, context=None, **keywords):
    return Site(context or Context(1, 1, {"name": "oslo"}, RecordDict(), {}), start(), {}, folder=folder, **keywords)


def fitted(site):
    return site.fit(site.model, [np.zeros(5)], gradient=lambda model, _: model)


def test_two_runs_at_once_share_one_ledger(tmp_path):
    contexts = [Context(run, 1, {"name": "oslo"}, RecordDict(), {}) for run in (1, 2)]
    for context in contexts * 2:
        fitted(classic_site(tmp_path, context, privacy="dp_sgd(1, 20)"))
    assert spent(tmp_path) == {(20, 1): 4}


@pytest.mark.parametrize(
    "release",
    [
        lambda site: site.evaluation(0.5, 5),
        lambda site: site.reply(fm.Update(start())),
        lambda site: site.reply(fitted(site), accuracy=0.5),
    ],
)
def test_whatever_leaves_without_noise_is_refused_or_counted(release, tmp_path):
    with pytest.raises(fm.InvalidValueError, match="has no noise"):
        release(classic_site(tmp_path / "private", privacy="dp_sgd(1, 20)"))
    release(classic_site(tmp_path))
    assert classic_site(tmp_path).epsilon() == math.inf


def test_a_ledger_needs_a_folder():
    with pytest.raises(fm.InvalidValueError, match="needs a name and a folder"):
        classic_site(None, privacy="dp_sgd(1, 20)")


@pytest.mark.parametrize("text", ["mean", "scaffold"])
def test_a_site_sends_what_only_its_own_module_freezes(face, text):
    def train(site):
        net = nn.Linear(2, 1)
        net.bias.requires_grad_(False)
        update = site.fit(net, [(torch.ones(3, 2), torch.zeros(3))], lr=0.125)
        assert len(update.model) == 2
        return update

    nodes = [SiteNode(id, name, train) for id, name in enumerate(QUADRATICS, 1)]
    model = [np.zeros((1, 2), np.float32), np.ones(1, np.float32)]
    outcome = face.run(partial(face.ours.MeldStrategy, text), model, nodes, 1)
    assert_close(outcome.model, [np.full((1, 2), -0.25), np.ones(1)])
